"""Linear layers that share an input, run as one matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from awq.modules.quant_linear import QuantLinear
from awq.ops import integer, w4a16
from awq.ops.cpu_support import on_huge_pages, trim_heap
from awq.ops.w4a16.cuda import settle

BLOCK_OUTPUTS = 32  # every packed layout is ordered by blocks of outputs, whose size divides this


class FusedLinear:
    """Gives the layers' outputs side by side, for inference.

    The weights exist once: each layer's becomes a view of the joint one. Layers that can't be joined run one by one.
    `bias` is the layers' biases side by side, or None to add none.
    """

    def __init__(self, layers: Sequence[nn.Module], bias: Tensor | None) -> None:
        self._layers: Sequence[Any] = layers
        self._bias = bias
        self._packed: Tensor | None = None
        quantized = [layer for layer in layers if isinstance(layer, QuantLinear)]
        if len(quantized) == len(layers) and _can_join(quantized):
            first, outputs = quantized[0], sum(layer.out_features for layer in quantized)
            self._packed = _join(quantized)
            self._op = w4a16 if first.rounding is None else integer
            self._settings: tuple[Any, ...]  # the op's arguments after the bias
            if first.rounding is None:
                self._settings = (outputs, first.in_features, first.group_size)
            else:
                self._settings = (first.factors, outputs, first.in_features, *first.rounding)

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed is not None:
            return self._op.linear(x, self._packed, self._bias, *self._settings)
        outputs = [layer.forward(x) for layer in self._layers]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


def _can_join(layers: Sequence[QuantLinear]) -> bool:
    if any(layer.input_order is not None for layer in layers):
        return False  # its own `forward` reorders the inputs
    if len({(layer.in_features, layer.group_size, layer.rounding) for layer in layers}) > 1:
        return False
    factors = [layer.factors for layer in layers if layer.factors is not None]
    are_equal = all(torch.equal(factors[0], other) for other in factors[1:])  # by value: each layer has its own copy
    return are_equal and all(layer.out_features % BLOCK_OUTPUTS == 0 for layer in layers[:-1])


def _join(layers: Sequence[QuantLinear]) -> Tensor:
    for layer in layers:
        layer.to(layer.packed.device)  # gives it this device's layout, if its buffers were moved one by one
    if len(layers) == 1:
        return layers[0].packed
    sizes = [len(layer.packed) for layer in layers]
    packed = on_huge_pages(layers[0].packed.new_empty(sum(sizes)))
    for layer, part in zip(layers, packed.split(sizes), strict=True):
        layer.packed = part.copy_(layer.packed)  # one at a time, so that only one layer exists twice
        if packed.is_cpu:
            trim_heap()
    return settle(packed)
