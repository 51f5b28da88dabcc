"""A layer's experts with quantized weights."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats import output_format
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight
from awq.modules.packed import Form, PackedModule, join_scales, split_scales
from awq.ops import moe
from awq.ops.moe.activation import UNGATED
from awq.ops.moe.stack import Expert
from awq.quant.spec import Shape

NAMES = ("gate_proj", "up_proj", "down_proj")  # the usual names of an expert's gate, up and down


class QuantExperts(PackedModule):
    """Experts that hold their weights once, in the layout of their device's kernels. `experts` is read one at a time.

    The state dict is in `format`, under `<index>.<name>`, with `names` for gate, up and down. Experts with the
    activation "relu2" have only the last two: they compute `relu(up) * up`, so up is its own gate. `biases` has a
    tensor [count, outputs] for each of an expert's layers.
    """

    gate_up: Tensor  # the words of `stack`
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        experts: Iterable[Expert],
        count: int,
        activation: str = "silu",
        names: Sequence[str] = NAMES,
        format: Format | None = None,
        biases: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.num_experts, self.activation = count, activation
        self.names = (names[-2], *names[-2:]) if activation == UNGATED else tuple(names)
        self._layers = tuple(dict.fromkeys(self.names))
        self._pack_experts(experts, biases)
        self.format = format or output_format(self.stack.gate_up.spec)

    @property
    def stack(self) -> moe.Stack:
        """The weights as `awq.ops.moe.experts` takes them."""
        buffers: dict[str, Any] = self._buffers  # faster than Module.__getattr__
        return moe.Stack(self._packed("gate_up"), self._packed("down"), buffers["gate_up_bias"], buffers["down_bias"])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return moe.experts(hidden_states, top_k_index, top_k_weights, self.stack, self.activation)

    def unpack(self, index: int) -> Expert:
        """Exactly the layers that the module was given for one expert."""
        expert = moe.unpack(self.stack, index)
        if self.scale_rest is None:
            return expert
        rests = self.scale_rest[index].split([weight.scales.numel() for weight in expert])
        return tuple(map(join_scales, expert, rests))

    def extra_repr(self) -> str:
        (spec, _), (_, (hidden, intermediate)) = self._forms.values()
        return (
            f"num_experts={self.num_experts}, hidden={hidden}, intermediate={intermediate}, "
            f"bits={spec.bits}, group_size={spec.group_size}, activation={self.activation}, "
            f"bias={self.down_bias is not None}"
        )

    def _stored_layers(self) -> dict[str, Form]:
        (spec, _), down = self._forms.values()
        gate = spec, Shape(*down[1][::-1])
        forms = dict(zip(self.names, (gate, gate, down), strict=True))
        return {f"{index}.{name}.": form for index in range(self.num_experts) for name, form in forms.items()}

    def _weights(self) -> Iterator[QuantizedWeight]:
        return (weight for index in range(self.num_experts) for weight in self.unpack(index))

    def _stored_tensors(self) -> dict[str, Tensor]:
        if (biases := moe.unpack_biases(self.stack)) is None:
            return {}
        named = list(zip(self._layers, biases, strict=True))
        return {f"{index}.{name}.bias": bias[index] for index in range(self.num_experts) for name, bias in named}

    def _pack(self, weights: Iterator[QuantizedWeight]) -> None:
        self._pack_experts(zip(*[weights] * len(self._layers), strict=True), moe.unpack_biases(self.stack))

    def _pack_experts(self, experts: Iterable[Expert], biases: Sequence[Tensor] | None) -> None:
        rests: list[Tensor] = []

        def rounded(expert: Expert) -> Expert:
            if len(expert) != len(self._layers):
                raise InputError(f"An expert with {self.activation} has the layers {self._layers}, not {len(expert)}.")
            weights, own_rests = zip(*map(split_scales, expert), strict=True)
            rests.extend(rest for rest in own_rests if rest is not None)
            return weights

        gate_up, down, gate_up_bias, down_bias = moe.pack(map(rounded, experts), self.num_experts, biases)
        rest = torch.cat(rests).view(self.num_experts, -1).to(down.words.device) if rests else None
        self._hold({"gate_up": gate_up, "down": down}, gate_up_bias=gate_up_bias, down_bias=down_bias, scale_rest=rest)
