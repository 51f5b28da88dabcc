"""Routed experts, whether transformers keeps them as a list of modules or fused in 3-D parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from awq.hf.activations import kernel_activation
from awq.hf.grouped_blocks import is_known_loop
from awq.hf.looped_experts import ParkedExpert, ParkedExperts
from awq.modules.experts import NAMES

# The names of gate, up and down in a list of experts. The second is Mixtral's in transformers 4.
SPELLINGS = (NAMES, ("w1", "w3", "w2"))

# The parameters of fused experts, [E, 2I, H] and [E, H, I], and the layers of an expert that each stacks by rows.
FUSED_GATE_UP, FUSED_DOWN = "gate_up_proj", "down_proj"
FUSED_LAYERS = {FUSED_GATE_UP: NAMES[:2], FUSED_DOWN: NAMES[2:]}

Matrices = tuple[Tensor, Tensor, Tensor]  # gate [I, H], up [I, H], down [H, I]


@dataclass(frozen=True)
class ExpertGroup:
    """Experts that each compute `down(activation(gate(x)) * up(x))`, without biases. Names are within a block."""

    module: str  # if fused, it is called with tokens [T, H], expert indices [T, k] and weights [T, k]
    parent: str | None  # if it is a list: the module that routes tokens and loops over it
    count: int
    spelling: tuple[str, str, str]

    def names(self, index: int) -> tuple[str, str, str]:
        gate, up, down = (f"{self.module}.{index}.{name}" for name in self.spelling)
        return gate, up, down

    def layers(self) -> list[str]:
        return [name for index in range(self.count) for name in self.names(index)]

    def weights(self, block: nn.Module, index: int) -> Matrices:
        """Views of the block's own tensors."""
        if self.parent is not None:
            gate, up, down = (block.get_parameter(f"{name}.weight").detach() for name in self.names(index))
            return gate, up, down
        gate_up, down = fused_weights(block.get_submodule(self.module))
        gate, up = gate_up[index].chunk(2)
        return gate, up, down[index]

    def activation(self, block: nn.Module) -> Callable[[Tensor], Tensor]:
        owner: Any = block.get_submodule(self.module if self.parent is None else f"{self.module}.0")
        return owner.act_fn

    def parked(self, block: nn.Module) -> nn.Module:
        """A stand-in that leaves the weights where they are, and converts one expert at a time as it runs."""
        activation = self.activation(block)
        return ParkedExperts(ParkedExpert(self.weights(block, index), activation) for index in range(self.count))


def find_experts(block: nn.Module) -> list[ExpertGroup]:
    """The groups of experts that awq can quantize. Works on a skeleton too."""
    groups = []
    for name, module in block.named_modules():
        parent, _, last = name.rpartition(".")
        if last != "experts":
            continue
        if isinstance(module, nn.ModuleList):
            fitting = [names for names in SPELLINGS if module and all(_is_gated(expert, names) for expert in module)]
            groups += [ExpertGroup(name, parent, len(module), names) for names in fitting if parent]
        elif can_replace_experts(block.get_submodule(parent)):
            groups.append(ExpertGroup(name, None, count_experts(module), NAMES))
    return groups


def count_experts(experts: Any) -> int:
    """The number of unquantized experts in a list or a fused module."""
    return len(experts if isinstance(experts, nn.ModuleList) else getattr(experts, FUSED_DOWN))


def fused_weights(experts: nn.Module) -> tuple[Tensor, Tensor]:
    """A fused module's gate and up, and its down, without their gradients."""
    return getattr(experts, FUSED_GATE_UP).detach(), getattr(experts, FUSED_DOWN).detach()


def witness_layer(module: str) -> str:
    """The name of one of a fused module's layers. A checkpoint that has it quantized has them all so."""
    return f"{module}.0.{NAMES[-1]}"


def can_replace_experts(block: nn.Module) -> bool:
    """Whether `QuantExperts` computes what `block.experts` does: gated MLPs with no biases, and a known activation."""
    return experts_activation(block) is not None


def experts_activation(block: Any) -> str | None:
    """The ops' name for the activation of a block's unquantized experts, or None if the op can't run them."""
    experts: Any = getattr(block, "experts", None)
    if isinstance(experts, nn.ModuleList):
        return kernel_activation(experts[0].act_fn) if is_known_loop(block) and len(experts) else None
    if experts is None or {name for name, _ in experts.named_parameters()} != FUSED_LAYERS.keys():
        return None
    # transformers marks the experts that all its own grouped matmuls can run, and how they differ from Mixtral's.
    is_plain = getattr(getattr(experts, "_apply_gate", None), "__name__", None) == "_default_apply_gate"
    if not is_plain or getattr(experts, "is_transposed", False) or not getattr(experts, "is_concatenated", True):
        return None
    return kernel_activation(getattr(experts, "act_fn", None))


def is_router(block: nn.Module, name: str) -> bool:
    """Whether a module chooses experts, or is part of one that does."""
    parts = name.split(".")
    return any(
        part == "router" or (part == "gate" and hasattr(block.get_submodule(".".join(parts[:depth])), "experts"))
        for depth, part in enumerate(parts)
    )


def _is_gated(expert: nn.Module, spelling: tuple[str, str, str]) -> bool:
    parameters = {name for name, _ in expert.named_parameters()}
    return parameters == {f"{name}.weight" for name in spelling} and hasattr(expert, "act_fn")
