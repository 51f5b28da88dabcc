"""The quantized weights of a layer's experts, stacked in the layout of their device's kernels."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
from awq.ops.cpu_support import on_huge_pages
from awq.ops.w4a16.weight import PackedWeight

Expert = tuple[QuantizedWeight, QuantizedWeight, QuantizedWeight]  # gate [I, H], up [I, H] and down [H, I]


class Stack(NamedTuple):
    """What `pack` returns: two weights whose words are [experts, words]."""

    gate_up: PackedWeight  # [2 * I, H] each; the rows of gate and up alternate, so a kernel has both at hand
    down: PackedWeight  # [H, I] each


def pack(experts: Iterable[Expert], count: int) -> Stack:
    """Stacks `count` experts of one shape, on the device of the first. It holds only one unpacked at a time."""
    stacked: list[PackedWeight] = []
    seen, symmetric = 0, True
    for seen, (gate, up, down) in enumerate(experts, 1):
        if seen > count:
            break
        if not stacked:
            expected = _form(gate), _form(gate), (*gate.shape[::-1], down.bits, down.group_size, gate.scales.dtype)
            device = gate.q.device
        if (found := (_form(gate), _form(up), _form(down))) != expected:
            raise InputError(
                f"Experts are stacked only if they are alike. In expert {seen - 1}, the outputs, inputs, bits, "
                f"group size and scale type of gate, up and down are {found}, and they should be {expected}."
            )
        symmetric &= gate.symmetric and up.symmetric and down.symmetric
        rows = w4a16.pack(_interleave(gate.to(device), up.to(device))), w4a16.pack(down.to(device))
        if not stacked:
            stacked = [row._replace(words=on_huge_pages(row.words.new_empty(count, len(row.words)))) for row in rows]
        for weight, row in zip(stacked, rows, strict=True):
            weight.words[seen - 1] = row.words
    if not stacked or seen != count:
        raise InputError(f"A stack of {count} experts was given {'more' if seen > count else seen}.")
    w4a16.cuda.settle(stacked[-1].words)
    return Stack(*(weight._replace(spec=replace(weight.spec, symmetric=symmetric)) for weight in stacked))


def unpack(stack: Stack, index: int) -> Expert:
    """Exactly the gate, up and down that `pack` was given for one expert."""
    pairs, down = _unpack_both(stack, index)

    def rows(weight: QuantizedWeight, which: slice) -> QuantizedWeight:
        q, zeros, scales = (part[which].contiguous() for part in (weight.q, weight.zeros, weight.scales))
        return replace(weight, q=q, zeros=zeros, scales=scales)

    return rows(pairs, slice(0, None, 2)), rows(pairs, slice(1, None, 2)), rows(down, slice(None))


def dequantize(stack: Stack, index: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """One expert's dense weights: [2 * I, H] with the gate's rows first, and [H, I]."""
    pairs, down = (weight.dequantize(dtype) for weight in _unpack_both(stack, index))
    return torch.cat([pairs[0::2], pairs[1::2]]), down


def _unpack_both(stack: Stack, index: int) -> list[QuantizedWeight]:
    return [w4a16.unpack(weight._replace(words=weight.words[index])) for weight in stack]


def _form(weight: QuantizedWeight) -> tuple[int, int, int, int, torch.dtype]:
    return weight.out_features, weight.in_features, weight.bits, weight.group_size, weight.scales.dtype


def _interleave(gate: QuantizedWeight, up: QuantizedWeight) -> QuantizedWeight:
    for weight in (gate, up):
        weight.require_plain("A stack of experts")
    pairs = (gate.q, up.q), (gate.zeros, up.zeros), (gate.scales, up.scales)
    q, zeros, scales = (torch.stack(pair, dim=1).flatten(0, 1) for pair in pairs)
    return QuantizedWeight(q, zeros, scales, bits=gate.bits)
