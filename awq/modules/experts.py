"""A layer's experts with quantized weights."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from awq.formats import output_format
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight
from awq.modules.packed import Form, PackedModule, join_scales, split_scales
from awq.ops import moe
from awq.ops.moe.stack import Expert
from awq.quant.spec import Shape

NAMES = ("gate_proj", "up_proj", "down_proj")  # the usual names of an expert's gate, up and down


class QuantExperts(PackedModule):
    """Experts that hold their weights once, in the layout of their device's kernels. `experts` is read one at a time.

    The state dict is in `format`, under `<index>.<name>`, with `names` for gate, up and down.
    """

    gate_up: Tensor  # the words of `stack`
    down: Tensor

    def __init__(
        self,
        experts: Iterable[Expert],
        count: int,
        activation: str = "silu",
        names: Sequence[str] = NAMES,
        format: Format | None = None,
    ) -> None:
        super().__init__()
        self.num_experts, self.activation, self.names = count, activation, tuple(names)
        self._pack(weight for gate, up, down in experts for weight in (gate, up, down))
        self.format = format or output_format(self.stack.gate_up.spec)

    @property
    def stack(self) -> moe.Stack:
        """The weights as `awq.ops.moe.experts` takes them."""
        return moe.Stack(self._packed("gate_up"), self._packed("down"))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return moe.experts(hidden_states, top_k_index, top_k_weights, self.stack, self.activation)

    def unpack(self, index: int) -> Expert:
        """Exactly the gate, up and down that the module was given for one expert."""
        expert = moe.unpack(self.stack, index)
        if self.scale_rest is None:
            return expert
        rests = self.scale_rest[index].split([weight.scales.numel() for weight in expert])
        gate, up, down = map(join_scales, expert, rests)
        return gate, up, down

    def extra_repr(self) -> str:
        (spec, _), (_, (hidden, intermediate)) = self._forms.values()
        return (
            f"num_experts={self.num_experts}, hidden={hidden}, intermediate={intermediate}, "
            f"bits={spec.bits}, group_size={spec.group_size}, activation={self.activation}"
        )

    def _stored_layers(self) -> dict[str, Form]:
        (spec, both), down = self._forms.values()
        gate = spec, Shape(both.outputs // 2, both.inputs)
        forms = dict(zip(self.names, (gate, gate, down), strict=True))
        return {f"{index}.{name}.": form for index in range(self.num_experts) for name, form in forms.items()}

    def _weights(self) -> Iterator[QuantizedWeight]:
        return (weight for index in range(self.num_experts) for weight in self.unpack(index))

    def _pack(self, weights: Iterator[QuantizedWeight]) -> None:
        rests: list[Tensor] = []

        def rounded(weight: QuantizedWeight) -> QuantizedWeight:
            weight, rest = split_scales(weight)
            if rest is not None:
                rests.append(rest)
            return weight

        each = map(rounded, weights)
        stack = moe.pack(zip(each, each, each, strict=True), self.num_experts)
        rest = torch.cat(rests).view(self.num_experts, -1).to(stack.down.words.device) if rests else None
        self._hold(stack._asdict(), scale_rest=rest)
