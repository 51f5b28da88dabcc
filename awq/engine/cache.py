"""Keys and values. Each sequence has a run of slots: its prompt's, and the same room to grow as the others."""

import math
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

MIN_SLOTS = 1024  # so that short calls all share one allocation, and the steps that were recorded on it
KEPT_SLOTS = 4096  # a larger cache is given up when a call needs less than half of it


class Cache:
    """`make_tables(n)` gives the rotary tables for n positions, by layer type. They grow with the cache."""

    def __init__(
        self,
        layers: int,
        key_shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        make_tables: Callable[[int], dict[str, Tensor]],
    ) -> None:
        self._count, self._key_shape, self._dtype, self._device = layers, key_shape, dtype, device
        self._make_tables = make_tables
        self.layers: list[tuple[Tensor, Tensor]] = []  # keys and values, [slots, key heads, head size]
        self.tables: dict[str, Tensor] = {}
        self.slots = 0
        self.starts: list[int] = []  # each sequence's first slot
        # Graphs and tapes by their owners. They point into the tensors, so they go when those are replaced.
        self.recordings: WeakKeyDictionary[object, Any] = WeakKeyDictionary()

    def arrange(self, lengths: Sequence[int], room: int, kept: Sequence[int]) -> int:
        """Makes space for sequences of these lengths and at least `room` more tokens each. Returns the room they got.

        The first `kept[b]` tokens of sequence b stay, if they have to be moved. After a failure the cache is empty.
        """
        needed = sum(lengths) + room * len(lengths)
        moves = any(kept[1:])  # the first sequence always starts at slot 0
        replaces = moves or not needed <= self.slots <= max(2 * needed, KEPT_SLOTS)
        slots = max(needed + needed // 16, MIN_SLOTS) if replaces else self.slots
        room = (slots - sum(lengths)) // len(lengths)
        starts = [0, *accumulate(length + room for length in lengths[:-1])]
        if replaces:
            self._replace(slots, list(zip(self.starts, starts, kept, strict=False)) if any(kept) else [])
        self.starts = starts
        return room

    def _replace(self, slots: int, runs: list[tuple[int, int, int]]) -> None:
        """`runs` are the slots to keep: from where, to where, and how many."""
        old = self.layers if runs else []
        self.recordings.clear()
        self.slots, self.layers, self.tables = 0, [], {}
        size_in_bytes = slots * bytes_per_slot(self._count, self._key_shape, self._dtype)
        if self._device.type == "cpu" and size_in_bytes > _host_memory():
            raise MemoryError  # the system would grant it, and end the process when it is written to
        sources, targets = (
            torch.tensor([run[side] + i for run in runs for i in range(run[2])], dtype=torch.int64, device=self._device)
            for side in (0, 1)
        )
        heads, size = self._key_shape
        layers = []
        for _ in range(self._count):
            # Stored by head, so that attention reads each head's keys in one run.
            pair = torch.zeros(2, heads, slots, size, dtype=self._dtype, device=self._device).transpose(1, 2).unbind()
            if old:  # freed layer by layer: growing takes little more memory than the new cache
                for new, previous in zip(pair, old.pop(0), strict=True):
                    new[targets] = previous[sources]
            layers.append((pair[0], pair[1]))
        self.tables, self.layers, self.slots = self._make_tables(slots), layers, slots


def bytes_per_slot(layers: int, key_shape: tuple[int, int], dtype: torch.dtype) -> int:
    return 2 * layers * math.prod(key_shape) * dtype.itemsize


def _host_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows, which grants only what it has
        return float("inf")
