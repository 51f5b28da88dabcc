"""GPTQ with a search of grids: rounding for the least output error, `trace(E H E')` for a weight error E.

P problems of one shape are solved at once. Inside, weights are held as [P, K, N], so that one input channel is one
contiguous row, and are rounded from the last channel to the first. Nothing here reads a value back from the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from awq.formats.plain import QuantizedWeight, Transform
from awq.ops.rounding import sweep
from awq.quant.grid import Grid
from awq.quantize.solve.hessian import columns, energies, factorize, reorder

# Scales are tried in these ranges, as shares of the one that just spans a group. Below 1 they clip its extremes.
# The fewer the bits, the more that pays.
CLIPS = {2: (0.45, 0.95), 3: (0.7, 1.04), 4: (0.79, 1.06), 5: (0.88, 1.06), 6: (0.93, 1.06), 8: (0.98, 1.03)}
LONG_GROUP_CLIPS = {2: (0.15, 0.9), 3: (0.25, 1.0), 4: (0.38, 1.02), 5: (0.5, 1.02), 6: (0.6, 1.02), 8: (0.8, 1.02)}
LONG_GROUP_GRIDS = 16
MAX_TRIAL_GROUP = 128  # up to this size, every grid gets a full trial with the GPTQ update


class Codes(NamedTuple):
    """Rounded weights [P, N, K] in G groups a row."""

    q: Tensor  # uint8 [P, N, K]
    zeros: Tensor  # uint8 [P, N, G]
    scales: Tensor  # fp32 [P, N, G], as `Grid.snap` gives them

    @classmethod
    def blank(cls, weight: Tensor, grid: Grid) -> "Codes":
        scales = weight.new_zeros(*weight.shape[:2], grid.spec.groups(weight.shape[2]))
        return cls(weight.new_zeros(weight.shape, dtype=torch.uint8), scales.to(torch.uint8), scales)

    def rows(self, rows: slice) -> "Codes":
        return Codes(*(tensor[:, rows] for tensor in self))

    def dequantize(self, grid: Grid) -> Tensor:
        groups = self.q.unflatten(2, (self.scales.shape[2], -1))
        return grid.dequantize(groups, self.zeros[..., None], self.scales[..., None]).flatten(2)

    def weight(self, problem: int, grid: Grid, transform: Transform | None = None) -> QuantizedWeight:
        """One problem's weight, as a checkpoint will hold it."""
        q, zeros, scales = (tensor[problem] for tensor in self)
        stored, spec = grid.as_stored(scales), grid.spec
        return QuantizedWeight(q.clone(), zeros.clone(), stored, None, transform, spec.bits, spec.symmetric)


def round_to_nearest(weight: Tensor, grid: Grid) -> Codes:
    """The baseline, which knows nothing of the inputs."""
    groups = weight.unflatten(2, (-1, grid.spec.inputs_per_group(weight.shape[2])))
    zeros, scales = grid.candidates(groups.amin(3), groups.amax(3))
    q = grid.encode(groups.clone(), zeros[..., None], scales[..., None])
    return Codes(q.flatten(2), zeros.to(torch.uint8), scales)


def rounding_order(hessian: Tensor, group_size: int) -> Tensor:
    """The channels by rising energy, so that the strongest are rounded first, while others can absorb their error.

    Groups stay whole, so the checkpoint needs no table.
    """
    energy = energies(hessian).unflatten(1, (-1, group_size))
    groups = energy.mean(2).argsort(dim=1, stable=True)[..., None]
    within = energy.argsort(dim=2, stable=True).take_along_dim(groups, 1)
    return (groups * group_size + within).flatten(1)


class Gptq:
    """Rounds any rows of fp32 weights [P, N, K] against a positive definite `hessian`, which it consumes."""

    def __init__(self, hessian: Tensor, grid: Grid, grids: int, sweeps: int) -> None:
        self.grid, self._sweeps = grid, sweeps
        self._group_size = group_size = grid.spec.inputs_per_group(hessian.shape[1])
        self._order = rounding_order(hessian, group_size)
        self._hessian = reorder(hessian, self._order)
        self._feedback, self._cost = factorize(hessian.clone())
        self._groups = [slice(start, start + group_size) for start in reversed(range(0, hessian.shape[1], group_size))]
        self._clips = clips_to_try(grid, group_size, grids, hessian.device)

    def __call__(self, weight: Tensor) -> Codes:
        target = columns(weight, self._order).mT.contiguous()
        error, zeros, scales = self._round_groups(target)
        for _ in range(self._sweeps):
            self._refine(target, error, zeros, scales)

        rounded = target.sub_(error).unflatten(1, (-1, self._group_size))
        q = self.grid.encode(rounded, zeros[:, :, None], scales[:, :, None]).flatten(1, 2)
        groups = self._order[:, :: self._group_size].argsort(dim=1)
        return Codes(
            columns(q.mT, self._order.argsort(dim=1)),
            columns(zeros.mT, groups).to(torch.uint8),
            columns(scales.mT, groups),
        )

    def output_energy(self, weight: Tensor) -> Tensor:
        """The squared norm [P, N] of each output of `weight` [P, N, K]."""
        weight = columns(weight, self._order)
        return (weight @ self._hessian).mul_(weight).sum(2)

    def _round_groups(self, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The greedy pass: the weights' errors [P, K, N], zeros [P, G, N] and scales [P, G, N]."""
        error, grids = torch.empty_like(target), []
        for group in self._groups:
            weight = target[:, group] + carried_error(self._feedback, group, error)
            levels, zero, scale = self._round_group(weight, self._feedback[:, group, group], self._cost[:, None, group])
            error[:, group] = target[:, group] - levels * scale
            grids.append((zero, scale))
        zeros, scales = (torch.cat(parts[::-1], 1) for parts in zip(*grids, strict=True))
        return error, zeros, scales

    def _round_group(self, weight: Tensor, feedback: Tensor, cost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Round one group [P, size, N] on several grids at once, and keep each output's best."""
        low, high = weight.amin(1, keepdim=True), weight.amax(1, keepdim=True)
        zeros, scales = self.grid.candidates(low, high, self._clips)  # [P, grids, N]
        if self._group_size > MAX_TRIAL_GROUP:
            zeros, scales = _best_plain_grid(self.grid, weight, cost, zeros, scales)
        exact = (weight.contiguous()[:, :, None] / scales[:, None]).flatten(2)  # [P, size, grids * N], in levels
        error, misses = sweep(exact, exact, feedback, zeros.flatten(1), self.grid.spec.max_code)
        best = ((cost @ misses.square_()).view_as(scales) * scales.square()).argmin(1, keepdim=True)
        zero, scale = zeros.gather(1, best), scales.gather(1, best)
        error = error.unflatten(2, scales.shape[1:]).take_along_dim(best[:, None], 2)[:, :, 0]
        return (weight / scale - error).round_(), zero, scale

    def _refine(self, target: Tensor, error: Tensor, zeros: Tensor, scales: Tensor) -> None:
        """One sweep of coordinate descent, in place: each code and then each scale moves to its best, the rest held."""
        for group, zero, scale in zip(self._groups, zeros.unbind(1)[::-1], scales.split(1, 1)[::-1], strict=True):
            local = self._hessian[:, group, group]
            energy = energies(local)[:, :, None]
            pull = (self._hessian[:, group] @ error).div_(scale)  # minus half the error's gradient, in levels
            old = (target[:, group] - error[:, group]).div_(scale).round_()
            lowered, _ = sweep(old, old + pull / energy, local / energy, zero, self.grid.spec.max_code)
            new = old - lowered
            pull += local @ lowered
            stretch = (new * pull).sum(1, keepdim=True) / (new * (local @ new)).sum(1, keepdim=True)
            scale.copy_(self.grid.snap(scale * (1 + stretch.nan_to_num(0, 0, 0))))  # all-zero levels give 0 / 0
            error[:, group] = target[:, group] - new * scale


def clips_to_try(grid: Grid, group_size: int, count: int, device: torch.device) -> Tensor:
    """The clips [count, 1] for groups of this size. A long group has a number of its own."""
    ranges, count = (CLIPS, count) if group_size <= MAX_TRIAL_GROUP else (LONG_GROUP_CLIPS, LONG_GROUP_GRIDS)
    low, high = ranges[grid.spec.bits]
    return torch.linspace(low, high, 2 * count + 1, device=device)[1::2, None]


def carried_error(feedback: Tensor, part: slice, error: Tensor) -> Tensor:
    """What to add to the rows `part` so that they best make up for the `error` [P, K, N] of the rows after them."""
    owed = feedback[:, part, part.stop :] @ error[:, part.stop :]
    return torch.linalg.solve_triangular(feedback[:, part, part], owed, upper=True)


def _best_plain_grid(grid: Grid, weight: Tensor, cost: Tensor, zeros: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The grid on which rounding to nearest loses least. Over a long group, that predicts GPTQ's best."""
    errors = [
        cost @ (grid.nearest(weight / scale, zero) * scale - weight).square()
        for zero, scale in zip(zeros.split(1, 1), scales.split(1, 1), strict=True)
    ]
    best = torch.cat(errors, 1).argmin(1, keepdim=True)
    return zeros.gather(1, best), scales.gather(1, best)
