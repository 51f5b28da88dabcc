"""The KV cache's tensors. `pages` decides who has which of their slots."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from awq.ops.kv import grid_dtype
from awq.support.memory import host_memory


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
    """Every layer's keys and values, and each slot's token. What a slot holds before it is written is never read.

    A quantized cache has `balances`: the offsets and scales of each layer's keys.
    """

    def __init__(self, layout: KVLayout, device: torch.device, balances: Sequence[tuple[Tensor, Tensor]] = ()) -> None:
        self.layout, self._device, self.balances = layout, device, balances
        self.rotary_tables: dict[str, Tensor] = {}
        self.slots = 0
        self.layers = [self._layer(0) for _ in range(layout.layers)]  # the layout's parts, [slots, key heads, width]
        self.text = torch.zeros(1, dtype=torch.int32, device=device)  # [slots + 1]; padding's slot, -1, is the last

    def resize(self, slots: int) -> None:
        """Moves to new tensors, and keeps what fits. After a failure, only `resize(0)` may follow."""
        if self._device.type == "cpu" and slots * self.layout.bytes_per_slot > host_memory():
            raise MemoryError  # the system would grant it, and end the process when it is written to
        kept = min(slots, self.slots)
        for index, old in enumerate(self.layers):  # layer by layer: growing takes little more than the new cache
            self.layers[index] = self._layer(slots)
            for new, previous in zip(self.layers[index], old, strict=True):
                new[:kept] = previous[:kept]
        self.text, self.slots = torch.cat([self.text[:kept], self.text.new_empty(slots - kept + 1)]), slots

    def _layer(self, slots: int) -> list[Tensor]:
        # Stored by head, so that attention reads a page of one head's keys in one run.
        return [
            torch.empty(self.layout.key_heads, slots, width, dtype=dtype, device=self._device).transpose(0, 1)
            for width, dtype in self.layout.parts
        ]
