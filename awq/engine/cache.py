"""The KV cache. Each sequence has a contiguous run of slots: its prompt's, and the same headroom as the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from awq.ops.kv import grid_dtype
from awq.support.memory import host_memory

MIN_SLOTS = 1024  # so that short calls all share one allocation, and the steps that were recorded on it
KEPT_SLOTS = 4096  # a larger cache is given up when a call needs less than half of it


@dataclass(frozen=True)
class KVLayout:
    layers: int
    key_heads: int
    head_size: int
    dtype: torch.dtype  # the activations'
    bits: int | None = None

    @property
    def parts(self) -> list[tuple[int, torch.dtype]]:
        """The widths and types of a layer's tensors: keys and values, or the codes and grids of each."""
        if self.bits is None:
            return [(self.head_size, self.dtype)] * 2
        return [(self.head_size * self.bits // 8, torch.uint8), (2, grid_dtype(self.dtype))] * 2

    @property
    def bytes_per_slot(self) -> int:
        return self.layers * self.key_heads * sum(width * dtype.itemsize for width, dtype in self.parts)


class KVCache:
    """Every layer's keys and values, and the rotary tables, which grow with them.

    `make_tables(n)` gives the tables for n positions, by layer type.
    A quantized cache has `balances`: the offsets and scales of each layer's keys.
    """

    def __init__(
        self,
        layout: KVLayout,
        device: torch.device,
        make_tables: Callable[[int], dict[str, Tensor]],
        balances: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        self._layout, self._device, self._make_tables = layout, device, make_tables
        self.balances = balances
        self.layers: list[list[Tensor]] = []  # the layout's parts, each [slots, key heads, width]
        self.rotary_tables: dict[str, Tensor] = {}
        self.slots = 0
        self.starts: list[int] = []  # each sequence's first slot
        # Graphs and tapes by their owners. They point into the tensors, so they go when those are replaced.
        self.recordings: WeakKeyDictionary[object, Any] = WeakKeyDictionary()

    def allocate(self, lengths: Sequence[int], headroom: int, kept: Sequence[int]) -> int:
        """Makes space for sequences of these lengths and at least `headroom` more tokens each. Returns their headroom.

        The first `kept[b]` tokens of sequence b stay, if they have to be moved. After a failure the cache is empty.
        """
        needed = sum(lengths) + headroom * len(lengths)
        moves = any(kept[1:])  # the first sequence always starts at slot 0
        replaces = moves or not needed <= self.slots <= max(2 * needed, KEPT_SLOTS)
        slots = max(needed + needed // 16, MIN_SLOTS) if replaces else self.slots
        headroom = (slots - sum(lengths)) // len(lengths)
        starts = [0, *accumulate(length + headroom for length in lengths[:-1])]
        if replaces:
            self._replace(slots, list(zip(self.starts, starts, kept, strict=False)) if any(kept) else [])
        self.starts = starts
        return headroom

    def _replace(self, slots: int, runs: list[tuple[int, int, int]]) -> None:
        """Moves to new tensors. `runs` are the slots to keep: from where, to where, and how many."""
        old = self.layers if runs else []
        self.recordings.clear()
        self.slots, self.layers, self.rotary_tables = 0, [], {}
        if self._device.type == "cpu" and slots * self._layout.bytes_per_slot > host_memory():
            raise MemoryError  # the system would grant it, and end the process when it is written to
        sources, targets = (
            torch.tensor([run[side] + i for run in runs for i in range(run[2])], dtype=torch.int64, device=self._device)
            for side in (0, 1)
        )
        layers = []
        for _ in range(self._layout.layers):
            # Stored by head, so that attention reads each head's keys in one run.
            parts = [
                torch.zeros(self._layout.key_heads, slots, width, dtype=dtype, device=self._device).transpose(0, 1)
                for width, dtype in self._layout.parts
            ]
            if old:  # freed layer by layer: growing takes little more memory than the new cache
                for new, previous in zip(parts, old.pop(0), strict=True):
                    new[targets] = previous[sources]
            layers.append(parts)
        self.rotary_tables, self.layers, self.slots = self._make_tables(slots), layers, slots
