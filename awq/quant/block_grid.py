"""The values that a group of a GGUF tensor can take."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from awq.quant.blocks import BlockSpec
from awq.quant.grid import SEARCH_DTYPE, SMALLEST_SCALE, Grid
from awq.quant.spec import WeightSpec

# As `grid.CLIPS`, for groups of 16 and 32. A minimum has shifts to try as well, so its range is narrower.
SYMMETRIC_CLIPS = {3: (0.8, 1.1), 4: (0.86, 1.1), 5: (0.93, 1.14), 6: (0.96, 1.14), 8: (0.99, 1.06)}
MINIMUM_CLIPS = {2: (0.7, 1.0), 4: (0.92, 1.04), 5: (0.97, 1.06)}
# The share of its widest group that a super-block's largest multiple spans. Less makes the other groups' steps finer.
REACH = {2: 0.95, 3: 1.03, 4: 1.06, 5: 1.08, 6: 1.1}
GOLDEN = 0.618034  # its multiples spread evenly over a step, however many are taken


@dataclass(frozen=True)
class BlockGrid(Grid):
    """A symmetric one's scale may be negative, which turns its longer side toward a group's largest weight."""

    spec: BlockSpec

    @property
    def has_minimum(self) -> bool:
        return not self.spec.symmetric

    def table(self, device: torch.device) -> Tensor | None:
        return None if self.spec.table is None else _on_device(self.spec.table, device)

    def units(self, groups: Tensor) -> Tensor:
        """A super-block's own scale and minimum. They are fixed first, so its groups can be rounded in any order."""
        spec = self.spec
        if not spec.is_super:
            return super().units(groups)
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        scales = (high - low) / spec.max_code if self.has_minimum else torch.minimum(*self._spans(low, high))
        count = spec.block_size // spec.group_size
        widest = torch.stack([scales, -low], -1).unflatten(-2, (-1, count)).amax(-2)
        return self.as_stored(widest * (REACH[spec.bits] / spec.max_multiple)).float().repeat_interleave(count, -2)

    def candidates(self, low: Tensor, high: Tensor, units: Tensor, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Beside its clip, each has another shift of the minimum or, with a table, the other sign."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        numbers = torch.arange(clips.numel(), device=clips.device).view_as(clips)
        if self.has_minimum:
            scales = self.snap((high - low) / self.spec.max_code * clips, units)
            shifts = (numbers * GOLDEN + 0.5) % 1 - 0.5
            minimums = (self.spec.max_code / 2 + shifts) * scales - (high + low) / 2
            return self.snap_minimums(minimums, units) / scales, scales
        upright, turned = self._spans(low, high)
        is_turned = turned < upright
        if self.spec.table is not None:  # turning it moves every level
            is_turned = is_turned ^ (numbers % 2 == 1)
        scales = self.snap(torch.where(is_turned, -turned, upright) * clips, units)
        return torch.full_like(scales, self.spec.zero), scales

    def snap(self, scales: Tensor, units: Tensor) -> Tensor:
        spec = self.spec
        sizes = scales if self.has_minimum else scales.abs()
        if spec.is_super:
            sizes = (sizes / units[..., 0]).round_().clamp_(1, spec.max_multiple).mul_(units[..., 0])
        else:
            sizes = super().snap(sizes, units)
        return sizes if self.has_minimum else sizes.copysign_(scales)

    def snap_minimums(self, minimums: Tensor, units: Tensor) -> Tensor:
        if not self.spec.is_super:
            return minimums.to(SEARCH_DTYPE).float()
        return (minimums / units[..., 1]).round_().clamp_(0, self.spec.max_multiple).mul_(units[..., 1])

    def as_stored(self, scales: Tensor) -> Tensor:
        return scales.abs().clamp(min=SMALLEST_SCALE).copysign(scales).to(SEARCH_DTYPE)

    def _spans(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The sizes of the positive and of the negative scale that just span a group."""
        spec = self.spec
        below, above = (-spec.table[0], spec.table[-1]) if spec.table else (spec.zero, spec.max_code - spec.zero)
        return torch.maximum(-low / below, high / above), torch.maximum(high / below, -low / above)

    def _clip_range(self, group_size: int) -> tuple[float, float]:
        return (MINIMUM_CLIPS if self.has_minimum else SYMMETRIC_CLIPS)[self.spec.bits]


def grid_of(spec: WeightSpec) -> Grid:
    return BlockGrid(spec) if isinstance(spec, BlockSpec) else Grid(spec)


@cache
def _on_device(table: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=device)
