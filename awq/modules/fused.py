"""Linear layers that share an input, run as one matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from awq.modules.quant_linear import QuantLinear
from awq.ops import integer, w4a16
from awq.ops.cpu_support import on_huge_pages, trim_heap
from awq.ops.w4a16.cuda import settle
from awq.ops.w4a16.weight import PackedWeight, kernel_spec
from awq.quant.spec import Shape

PANEL_OUTPUTS = 32  # every packed layout is ordered by panels of outputs, whose size divides this


class FusedLinear:
    """Linear layers that give their outputs side by side, for inference.

    The weights exist once: each layer's becomes a view of the joint one. Layers that can't be joined run one by one.
    `bias` is the layers' biases side by side, or None to add none.
    """

    def __init__(self, layers: Sequence[nn.Module], bias: Tensor | None) -> None:
        self._layers: Sequence[Any] = layers
        self._bias = bias
        self._weight: PackedWeight | None = None
        quantized = [layer for layer in layers if isinstance(layer, QuantLinear)]
        if len(quantized) == len(layers) and _can_join(quantized):
            first = quantized[0]
            self._weight = _join(quantized)
            self._op = w4a16 if first.rounding is None else integer
            self._transform: tuple[Any, ...] = () if first.rounding is None else (first.factors, *first.rounding)

    def __call__(self, x: Tensor) -> Tensor:
        if self._weight is not None:
            return self._op.linear(x, self._weight, self._bias, *self._transform)
        outputs = [layer.forward(x) for layer in self._layers]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


def _can_join(layers: Sequence[QuantLinear]) -> bool:
    if any(layer.input_order is not None for layer in layers):
        return False  # its own `forward` reorders the inputs
    if len({(layer.in_features, layer.spec.bits, layer.group_size, layer.rounding) for layer in layers}) > 1:
        return False
    factors = [layer.factors for layer in layers if layer.factors is not None]
    are_equal = all(torch.equal(factors[0], other) for other in factors[1:])  # by value: each layer has its own copy
    return are_equal and all(layer.out_features % PANEL_OUTPUTS == 0 for layer in layers[:-1])


def _join(layers: Sequence[QuantLinear]) -> PackedWeight:
    for layer in layers:
        layer.to(layer.packed.device)  # gives it this device's layout, if its buffers were moved one by one
    first = layers[0]
    if len(layers) == 1:
        return first.packed_weight
    sizes = [len(layer.packed) for layer in layers]
    words = on_huge_pages(first.packed.new_empty(sum(sizes)))
    for layer, part in zip(layers, words.split(sizes), strict=True):
        layer.packed = part.copy_(layer.packed)  # one at a time, so that only one layer exists twice
        if words.is_cpu:
            trim_heap()
    shape = Shape(sum(layer.out_features for layer in layers), first.in_features)
    return PackedWeight(settle(words), kernel_spec(first.group_size, first.spec.bits), shape)
