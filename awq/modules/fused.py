"""Linear layers that share an input, run as one matmul."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from awq.modules.quant_linear import QuantLinear
from awq.ops import integer, w4a16
from awq.ops.columns import join_columns, reorder_columns
from awq.ops.cpu_support import on_huge_pages, trim_heap
from awq.ops.w4a16.cuda import settle
from awq.ops.w4a16.weight import PackedWeight, kernel_spec
from awq.quant.spec import Shape

PANEL_OUTPUTS = 32  # every packed layout is ordered by panels of outputs, whose size divides this


class FusedLinear:
    """Linear layers that map [tokens, inputs] to their outputs side by side, for inference.

    The weights exist once: each layer's becomes a view of the joint one. Layers that can't be joined run one by one.
    `bias` is the layers' biases side by side, or None to add none.
    """

    def __init__(self, layers: Sequence[Any], bias: Tensor | None) -> None:
        self._parts: list[Callable[[Tensor], Tensor]]
        if all(isinstance(layer, QuantLinear) for layer in layers) and _can_join(layers):
            self._parts = [_Matmul(layers, bias)]
        else:
            biases = [None] * len(layers) if bias is None else bias.split([layer.out_features for layer in layers])
            self._parts = [
                _Matmul([layer], own) if isinstance(layer, QuantLinear) else layer.forward
                for layer, own in zip(layers, biases, strict=True)
            ]

    def __call__(self, x: Tensor) -> Tensor:
        if len(self._parts) == 1:
            return self._parts[0](x)
        first, *others = (part(x) for part in self._parts)
        return join_columns(first, others)

    def plain_operands(self) -> tuple[PackedWeight, Tensor | None] | None:
        """The weight and the bias, if a call is one W4A16 matmul and nothing else."""
        first, *others = self._parts
        return first.plain_operands() if isinstance(first, _Matmul) and not others else None


class _Matmul:
    """Quantized layers that `_can_join`."""

    def __init__(self, layers: Sequence[QuantLinear], bias: Tensor | None) -> None:
        first = layers[0]
        self._weight, self._bias, self._order = _join(layers), bias, first.input_order
        self._op = w4a16 if first.rounding is None else integer
        self._options: tuple[Any, ...] = (first.may_round_inputs,)
        if first.rounding is not None:
            self._options = (first.factors, *first.rounding)

    def __call__(self, x: Tensor) -> Tensor:
        if self._order is not None:
            x = reorder_columns(x, self._order)
        return self._op.linear(x, self._weight, self._bias, *self._options)

    def plain_operands(self) -> tuple[PackedWeight, Tensor | None] | None:
        return (self._weight, self._bias) if self._op is w4a16 and self._order is None else None


def _can_join(layers: Sequence[QuantLinear]) -> bool:
    if len({(layer.in_features, layer.spec.bits, layer.group_size, layer.rounding) for layer in layers}) > 1:
        return False
    are_alike = _are_equal([layer.factors for layer in layers]) and _are_equal([layer.input_order for layer in layers])
    return are_alike and all(layer.out_features % PANEL_OUTPUTS == 0 for layer in layers[:-1])


def _are_equal(tensors: Sequence[Tensor | None]) -> bool:
    """By value, since each layer has its own copy."""
    first, *others = tensors
    return all(first is other if first is None or other is None else torch.equal(first, other) for other in others)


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
