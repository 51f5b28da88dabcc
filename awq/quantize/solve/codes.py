"""Rounded weights, as the solver holds them and as a checkpoint will."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from awq.formats.blocks import BlockWeight
from awq.formats.plain import QuantizedWeight, Transform
from awq.quant.blocks import BlockSpec
from awq.quant.grid import SEARCH_DTYPE, Grid

RoundedWeight = QuantizedWeight | BlockWeight


class Codes(NamedTuple):
    """Rounded weights [P, N, K] in G groups a row."""

    q: Tensor  # uint8 [P, N, K]
    zeros: Tensor  # fp32 [P, N, G]
    scales: Tensor  # fp32 [P, N, G], as `Grid.snap` gives them
    units: Tensor  # fp32 [P, N, G, 2 or none], as `Grid.units` gives them

    @classmethod
    def blank(cls, weight: Tensor, grid: Grid) -> "Codes":
        units = grid.units(weight.new_zeros(*weight.shape[:2], grid.spec.groups(weight.shape[2]), 1)).zero_()
        zeros, scales = (units.new_zeros(units.shape[:3]) for _ in range(2))
        return cls(weight.new_zeros(weight.shape, dtype=torch.uint8), zeros, scales, units)

    def rows(self, rows: slice) -> "Codes":
        return Codes(*(tensor[:, rows] for tensor in self))

    def dequantize(self, grid: Grid) -> Tensor:
        groups = self.q.unflatten(2, (self.scales.shape[2], -1))
        return grid.dequantize(groups, self.zeros[..., None], self.scales[..., None]).flatten(2)

    def weight(self, problem: int, grid: Grid, transform: Transform | None = None) -> RoundedWeight:
        """One problem's weight, as a checkpoint will hold it."""
        (q, zeros, scales, units), spec = (tensor[problem] for tensor in self), grid.spec
        if not isinstance(spec, BlockSpec):
            stored = grid.as_stored(scales)
            return QuantizedWeight(q.clone(), zeros.to(torch.uint8), stored, None, transform, spec.bits, spec.symmetric)
        own = torch.stack([scales, (zeros - spec.zero) * scales], 2)
        multiples = (own / units).round() if spec.is_super else torch.ones_like(own)
        blocks = units[:, :: spec.block_size // spec.group_size] if spec.is_super else own
        scales, minimums = blocks.to(SEARCH_DTYPE).unbind(2)
        return BlockWeight(spec, q.clone(), scales, minimums * grid.has_minimum, multiples.to(torch.int8))


def round_to_nearest(weight: Tensor, grid: Grid) -> Codes:
    """The baseline, which knows nothing of the inputs."""
    groups = weight.unflatten(2, (-1, grid.spec.inputs_per_group(weight.shape[2])))
    units = grid.units(groups)
    zeros, scales = grid.candidates(groups.amin(3), groups.amax(3), units, weight.new_ones(()))
    return Codes(grid.encode(groups, zeros[..., None], scales[..., None]).flatten(2), zeros, scales, units)


def rescaled(weight: RoundedWeight, factors: Tensor) -> RoundedWeight:
    """The weight with a factor on each of its `scales`, or on each row. No code changes."""
    if isinstance(weight, BlockWeight):
        return weight.rescaled(factors)
    return replace(weight, scales=Grid(weight.spec).as_stored(weight.scales * factors))
