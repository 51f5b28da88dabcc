"""The values that a group's weights can take. This is all that the solver knows of a spec."""

from dataclasses import dataclass

import torch
from torch import Tensor

from awq.quant.spec import WeightSpec

# Scales are searched among the values of fp16, whatever their stored type, so that any model can run in fp16 exactly.
SEARCH_DTYPE = torch.float16
SMALLEST_SCALE = 2.0**-24  # of fp16

# Scales are tried in these ranges, as shares of the one that just spans a group. Below 1 they clip its extremes.
# The fewer the bits, the more that pays.
CLIPS = {2: (0.45, 0.95), 3: (0.7, 1.04), 4: (0.79, 1.06), 5: (0.88, 1.06), 6: (0.93, 1.06), 8: (0.98, 1.03)}
LONG_GROUP_CLIPS = {2: (0.15, 0.9), 3: (0.25, 1.0), 4: (0.38, 1.02), 5: (0.5, 1.02), 6: (0.6, 1.02), 8: (0.8, 1.02)}
LONG_GROUP_GRIDS = 16
MAX_SHORT_GROUP = 128


@dataclass(frozen=True)
class Grid:
    """The values `(level - zero) * scale`, with a whole number as the zero. A level is a code. It computes in fp32."""

    spec: WeightSpec

    @property
    def has_minimum(self) -> bool:
        """Whether a zero may lie between the levels."""
        return False

    def table(self, device: torch.device) -> Tensor | None:
        """Each code's level, if they differ."""
        return None

    def clips(self, group_size: int, count: int, device: torch.device) -> Tensor:
        """The clips [count, 1] to try on groups of this size. A long group has a number of its own."""
        low, high = self._clip_range(group_size)
        count = count if group_size <= MAX_SHORT_GROUP else LONG_GROUP_GRIDS
        return torch.linspace(low, high, 2 * count + 1, device=device)[1::2, None]

    def units(self, groups: Tensor) -> Tensor:
        """For weights [..., G, size], what each group's scale and minimum must be multiples of: [..., G, 2 or none]."""
        return groups.new_empty(*groups.shape[:-1], 0)

    def candidates(self, low: Tensor, high: Tensor, units: Tensor, clips: Tensor) -> tuple[Tensor, Tensor]:
        """The zeros and scales for groups whose weights span `low` to `high`, one pair for each of `clips`.

        A clip is the share of that range which the grid covers. The range always includes 0, as a zero point must.
        """
        low, high, top = low.clamp(max=0), high.clamp(min=0), self.spec.max_code
        if self.spec.symmetric:
            middle = self.spec.midpoint
            scales = self.snap(torch.maximum(-low / middle, high / (middle - 1)) * clips, units)
            return torch.full_like(scales, middle), scales
        scales = self.snap((high - low) / top * clips, units)
        return (top / 2 - (high + low) / 2 / scales).round().clamp(0, top), scales

    def snap(self, scales: Tensor, units: Tensor) -> Tensor:
        """The nearest scales that the search may choose. None is zero."""
        return _in_fp16(scales)

    def snap_minimums(self, minimums: Tensor, units: Tensor) -> Tensor:
        """The same for `zero * scale`, on a grid that has a minimum."""
        return minimums

    def as_stored(self, scales: Tensor) -> Tensor:
        """The scales as a checkpoint will hold them, in its type."""
        return _in_fp16(scales).to(self.spec.scale_dtype)

    def encode(self, weights: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
        """The uint8 code nearest to each weight."""
        places = torch.addcdiv(zeros, weights, scales)
        return nearest_code(places, self.spec.max_code, self.table(weights.device)).to(torch.uint8)

    def dequantize(self, codes: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
        table = self.table(codes.device)
        return (codes.float() if table is None else table[codes.int()]).sub_(zeros).mul_(scales)

    def errors(self, weights: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
        """The squared errors of rounding to nearest."""
        return self.dequantize(self.encode(weights, zeros, scales), zeros, scales).sub_(weights).square_()

    def _clip_range(self, group_size: int) -> tuple[float, float]:
        return (CLIPS if group_size <= MAX_SHORT_GROUP else LONG_GROUP_CLIPS)[self.spec.bits]


def nearest_code(places: Tensor, max_code: int, table: Tensor | None) -> Tensor:
    """The code whose level is nearest to each of `places`, which may be overwritten."""
    if table is None:
        return places.round_().clamp_(0, max_code)
    return torch.bucketize(places.contiguous(), (table[:-1] + table[1:]) / 2, out_int32=True)


def _in_fp16(scales: Tensor) -> Tensor:
    return scales.clamp(min=SMALLEST_SCALE).to(SEARCH_DTYPE).float()
