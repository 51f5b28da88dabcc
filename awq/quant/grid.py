"""The values that a group's weights can take. This is all that the solver knows of a spec."""

from dataclasses import dataclass

import torch
from torch import Tensor

from awq.quant.spec import WeightSpec

# Scales are searched among the values of fp16, whatever their stored type, so that any model can run in fp16 exactly.
SEARCH_DTYPE = torch.float16
SMALLEST_SCALE = 2.0**-24  # of fp16


@dataclass(frozen=True)
class Grid:
    """Evenly spaced values, `level * scale`. A level is a code less its group's zero point. It computes in fp32."""

    spec: WeightSpec

    def candidates(self, low: Tensor, high: Tensor, clips: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """The zero points and scales for groups whose weights span `low` to `high`, one pair for each of `clips`.

        A clip is the share of that range which the grid covers. The range always includes 0, as a zero point must.
        """
        low, high, top = low.clamp(max=0), high.clamp(min=0), self.spec.max_code
        if self.spec.symmetric:
            middle = self.spec.midpoint
            scales = self.snap(torch.maximum(-low / middle, high / (middle - 1)) * clips)
            return torch.full_like(scales, middle), scales
        scales = self.snap((high - low) / top * clips)
        return (top / 2 - (high + low) / 2 / scales).round().clamp(0, top), scales

    def nearest(self, values: Tensor, zeros: Tensor) -> Tensor:
        """The level nearest to each of `values`, which are weights divided by their scales."""
        return values.round().clamp_(-zeros, self.spec.max_code - zeros)

    def encode(self, weights: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
        """The uint8 code nearest to each weight. `weights` is overwritten."""
        return weights.div_(scales).round_().add_(zeros).clamp_(0, self.spec.max_code).to(torch.uint8)

    def dequantize(self, codes: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
        return codes.float().sub_(zeros).mul_(scales)

    def snap(self, scales: Tensor) -> Tensor:
        """The nearest scales that the search may choose. None is zero."""
        return scales.clamp(min=SMALLEST_SCALE).to(SEARCH_DTYPE).float()

    def as_stored(self, scales: Tensor) -> Tensor:
        """The scales as a checkpoint will hold them, in its type."""
        return self.snap(scales).to(self.spec.scale_dtype)
