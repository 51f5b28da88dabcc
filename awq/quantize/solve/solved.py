"""What the solver makes of a block."""

from dataclasses import dataclass, field

from torch import Tensor

from awq.quantize.solve.codes import RoundedWeight


@dataclass
class SolvedBlock:
    """Tensors are on the host, and names are those within the block."""

    weights: dict[str, RoundedWeight] = field(default_factory=dict)
    parameters: dict[str, Tensor] = field(default_factory=dict)  # the dense ones that changed, in their stored types
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)  # relative, ours and round-to-nearest's
    thin_experts: dict[str, int] = field(default_factory=dict)  # with fewer tokens than inputs, and how many
    past_float16: list[str] = field(default_factory=list)  # layers whose activations would overflow it
