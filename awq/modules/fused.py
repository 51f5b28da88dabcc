"""Linear layers that share an input, run as one matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from awq.modules.linear import QuantLinear
from awq.ops import w4a16
from awq.ops.cpu_support import on_huge_pages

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
            inputs, group = quantized[0].in_features, quantized[0].group_size
            self._packed = _join(quantized)
            self._shape = (sum(layer.out_features for layer in quantized), inputs, group)

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed is not None:
            return w4a16.linear(x, self._packed, self._bias, *self._shape)
        outputs = [
            layer.forward(x) if isinstance(layer, QuantLinear) else functional.linear(x, layer.weight, layer.bias)
            for layer in self._layers
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


def _can_join(layers: Sequence[QuantLinear]) -> bool:
    alike = len({(layer.in_features, layer.group_size) for layer in layers}) == 1
    return alike and all(layer.out_features % BLOCK_OUTPUTS == 0 for layer in layers[:-1])


def _join(layers: Sequence[QuantLinear]) -> Tensor:
    if len(layers) == 1:
        return layers[0].packed
    sizes = [len(layer.packed) for layer in layers]
    packed = torch.cat([layer.packed for layer in layers], out=on_huge_pages(layers[0].packed.new_empty(sum(sizes))))
    if packed.is_cuda:  # a matmul starts to read its weights before the kernel ahead of it has ended
        torch.cuda.current_stream(packed.device).synchronize()
    for layer, part in zip(layers, packed.split(sizes), strict=True):
        layer.packed = part
    return packed
