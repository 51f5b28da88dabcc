"""The quantized weights of a layer's experts, stacked in the layout of their device's kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
from awq.ops.cpu_support import on_huge_pages
from awq.ops.w4a16.weight import PackedWeight

Expert = tuple[QuantizedWeight, ...]  # gate [I, H], up [I, H] and down [H, I]; or only up and down


class Stack(NamedTuple):
    """What `pack` returns: two weights whose words are [experts, words], and their biases."""

    gate_up: PackedWeight  # [2 * I, H] each; the rows of gate and up alternate, so a kernel has both at hand
    down: PackedWeight  # [H, I] each
    gate_up_bias: Tensor | None = None  # [experts, the rows of gate_up]
    down_bias: Tensor | None = None  # [experts, H]

    @property
    def is_gated(self) -> bool:
        """If not, `gate_up` is up alone, [I, H]."""
        return self.gate_up.shape.outputs != self.down.shape.inputs


def pack(experts: Iterable[Expert], count: int, biases: Sequence[Tensor] | None = None) -> Stack:
    """Stacks `count` experts of one shape, on the device of the first. It holds only one unpacked at a time.

    `biases` has a tensor [count, outputs] for each of an expert's layers.
    """
    stacked: list[PackedWeight] = []
    seen, symmetric = 0, True
    for seen, expert in enumerate(experts, 1):
        if seen > count:
            break
        if len(expert) not in (2, 3):
            raise InputError(f"An expert is its gate, up and down, or only up and down, not {len(expert)} layers.")
        *firsts, down = expert
        if not stacked:
            first, device = firsts[0], firsts[0].q.device
            last = (*first.shape[::-1], down.bits, down.group_size, first.scales.dtype)
            expected = (*[_form(first)] * len(firsts), last)
        if (found := tuple(map(_form, expert))) != expected:
            raise InputError(
                f"Experts are stacked only if they are alike. In expert {seen - 1}, the outputs, inputs, bits, "
                f"group size and scale type of the layers are {found}, and they should be {expected}."
            )
        symmetric &= all(weight.symmetric for weight in expert)
        rows = w4a16.pack(_interleave([weight.to(device) for weight in firsts])), w4a16.pack(down.to(device))
        if not stacked:
            stacked = [row._replace(words=on_huge_pages(row.words.new_empty(count, len(row.words)))) for row in rows]
        for weight, row in zip(stacked, rows, strict=True):
            weight.words[seen - 1] = row.words
    if not stacked or seen != count:
        raise InputError(f"A stack of {count} experts was given {'more' if seen > count else seen}.")
    w4a16.cuda.settle(stacked[-1].words)
    gate_up, downs = (weight._replace(spec=replace(weight.spec, symmetric=symmetric)) for weight in stacked)
    if biases is None:
        return Stack(gate_up, downs)
    return Stack(gate_up, downs, *_pack_biases(biases, [[count, form[0]] for form in expected], device))


def unpack(stack: Stack, index: int) -> Expert:
    """Exactly the layers that `pack` was given for one expert."""
    gate_up, down = _unpack_both(stack, index)

    def rows(weight: QuantizedWeight, which: slice) -> QuantizedWeight:
        q, zeros, scales = (part[which].contiguous() for part in (weight.q, weight.zeros, weight.scales))
        return replace(weight, q=q, zeros=zeros, scales=scales)

    return *(rows(gate_up, which) for which in _rows_by_layer(stack)), rows(down, slice(None))


def unpack_biases(stack: Stack) -> list[Tensor] | None:
    """The biases that `pack` was given, as views."""
    if stack.gate_up_bias is None or stack.down_bias is None:
        return None
    return [*(stack.gate_up_bias[:, which] for which in _rows_by_layer(stack)), stack.down_bias]


def dequantize(stack: Stack, index: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """One expert's dense weights: [2 * I, H] with the gate's rows first, and [H, I]."""
    gate_up, down = (weight.dequantize(dtype) for weight in _unpack_both(stack, index))
    return _gate_first(stack, gate_up), down


def dense_biases(stack: Stack, index: int, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The biases that go with the weights from `dequantize`."""
    gate_up, down = (None if bias is None else bias[index].to(dtype) for bias in (stack.gate_up_bias, stack.down_bias))
    return None if gate_up is None else _gate_first(stack, gate_up), down


def _rows_by_layer(stack: Stack) -> list[slice]:
    return [slice(0, None, 2), slice(1, None, 2)] if stack.is_gated else [slice(None)]


def _gate_first(stack: Stack, rows: Tensor) -> Tensor:
    return torch.cat([rows[which] for which in _rows_by_layer(stack)])


def _unpack_both(stack: Stack, index: int) -> list[QuantizedWeight]:
    return [w4a16.unpack(weight._replace(words=weight.words[index])) for weight in (stack.gate_up, stack.down)]


def _form(weight: QuantizedWeight) -> tuple[int, int, int, int, torch.dtype]:
    return weight.out_features, weight.in_features, weight.bits, weight.group_size, weight.scales.dtype


def _interleave(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    for weight in weights:
        weight.require_plain("A stack of experts")
    parts = zip(*((weight.q, weight.zeros, weight.scales) for weight in weights), strict=True)
    q, zeros, scales = (torch.stack(part, dim=1).flatten(0, 1) for part in parts)
    return QuantizedWeight(q, zeros, scales, bits=weights[0].bits)


def _pack_biases(biases: Sequence[Tensor], shapes: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    found = [list(bias.shape) for bias in biases]
    if found != shapes or not all(bias.is_floating_point() for bias in biases):
        raise InputError(f"The biases of these experts are floats {shapes}, one for each layer, not {found}.")
    *firsts, down = (bias.detach().to(device) for bias in biases)
    return torch.stack(firsts, dim=2).flatten(1), down.clone(memory_format=torch.contiguous_format)
