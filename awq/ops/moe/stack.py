"""The 4-bit weights of a layer's experts, stacked in the layout of their device's kernels."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
from awq.ops.cpu_support import on_huge_pages

Expert = tuple[QuantizedWeight, QuantizedWeight, QuantizedWeight]  # gate [I, H], up [I, H] and down [H, I]


class Stack(NamedTuple):
    """What `pack` returns. The layout may change between releases, so it is never stored."""

    gate_up: Tensor  # int32 [experts, words]; the rows of gate and up alternate, so a kernel has both at hand
    down: Tensor  # int32 [experts, words]
    hidden: int
    intermediate: int
    gate_up_group: int
    down_group: int
    scale_dtype: torch.dtype


def pack(experts: Iterable[Expert], count: int) -> Stack:
    """Stacks `count` experts of one shape, on the device of the first. It holds only one unpacked at a time."""
    stack, seen = None, 0
    for seen, (gate, up, down) in enumerate(experts, 1):
        if seen > count:
            break
        if stack is None:
            expected = _form(gate), _form(gate), (gate.in_features, gate.out_features, down.group_size, _form(gate)[3])
            device = gate.q.device
        if (found := (_form(gate), _form(up), _form(down))) != expected:
            raise InputError(
                f"Experts are stacked only if they are alike. In expert {seen - 1}, the outputs, inputs, group size "
                f"and scale type of gate, up and down are {found}, and they should be {expected}."
            )
        rows = w4a16.pack(_interleave(gate.to(device), up.to(device))), w4a16.pack(down.to(device))
        if stack is None:
            first, second = (on_huge_pages(row.new_empty(count, len(row))) for row in rows)
            sizes = gate.in_features, gate.out_features, gate.group_size, down.group_size
            stack = Stack(first, second, *sizes, gate.scales.dtype)
        stack.gate_up[seen - 1], stack.down[seen - 1] = rows
    if stack is None or seen != count:
        raise InputError(f"A stack of {count} experts was given {'more' if seen > count else seen}.")
    w4a16.cuda.settle(stack.down)
    return stack


def unpack(stack: Stack, index: int) -> Expert:
    """Exactly the gate, up and down that `pack` was given for one expert."""
    pairs = w4a16.unpack(stack.gate_up[index], 2 * stack.intermediate, stack.hidden, stack.gate_up_group)
    down = w4a16.unpack(stack.down[index], stack.hidden, stack.intermediate, stack.down_group)

    def rows(weight: QuantizedWeight, which: slice) -> QuantizedWeight:
        q, zeros, scales = (part[which].contiguous() for part in (weight.q, weight.zeros, weight.scales))
        return QuantizedWeight(q, zeros, scales.to(stack.scale_dtype))

    return rows(pairs, slice(0, None, 2)), rows(pairs, slice(1, None, 2)), rows(down, slice(None))


def _form(weight: QuantizedWeight) -> tuple[int, int, int, torch.dtype]:
    return weight.out_features, weight.in_features, weight.group_size, weight.scales.dtype


def _interleave(gate: QuantizedWeight, up: QuantizedWeight) -> QuantizedWeight:
    for weight in (gate, up):
        weight.require("A stack of experts")
    pairs = (gate.q, up.q), (gate.zeros, up.zeros), (gate.scales, up.scales)
    q, zeros, scales = (torch.stack(pair, dim=1).flatten(0, 1) for pair in pairs)
    return QuantizedWeight(q, zeros, scales)
