"""GPTQ with a search of grids: rounding for the least output error, `trace(E H E')` for a weight error E.

P problems of one shape are solved at once. Inside, weights are held as [P, K, N], so that one input channel is one
contiguous row, and are rounded from the last channel to the first. Nothing here reads a value back from the device.
"""

import torch
from torch import Tensor

from awq.ops.rounding import sweep
from awq.quant.grid import MAX_SHORT_GROUP, Grid
from awq.quantize.solve.codes import Codes
from awq.quantize.solve.hessian import columns, energies, factorize, reorder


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
        self._clips, self._table = grid.clips(group_size, grids, hessian.device), grid.table(hessian.device)

    def __call__(self, weight: Tensor) -> Codes:
        size = self._group_size
        target, groups = columns(weight, self._order).mT.contiguous(), self._order[:, ::size] // size
        units = self.grid.units(weight.unflatten(2, (-1, size)))
        ordered = units[torch.arange(len(units), device=units.device)[:, None], :, groups]  # [P, G, N, *]
        error, zeros, scales = self._round_groups(target, ordered)
        for _ in range(self._sweeps):
            self._refine(target, error, zeros, scales, ordered)

        rounded = target.sub_(error).unflatten(1, (-1, size))
        del error
        q, back = self.grid.encode(rounded, zeros[:, :, None], scales[:, :, None]).flatten(1, 2), groups.argsort(dim=1)
        return Codes(
            columns(q.mT, self._order.argsort(dim=1)), columns(zeros.mT, back), columns(scales.mT, back), units
        )

    def output_energy(self, weight: Tensor) -> Tensor:
        """The squared norm [P, N] of each output of `weight` [P, N, K]."""
        weight = columns(weight, self._order)
        return (weight @ self._hessian).mul_(weight).sum(2)

    def _round_groups(self, target: Tensor, units: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The greedy pass: the weights' errors [P, K, N], zeros [P, G, N] and scales [P, G, N]."""
        error, grids = torch.empty_like(target), []
        for group, unit in zip(self._groups, units.split(1, 1)[::-1], strict=True):
            weight = target[:, group] + carried_error(self._feedback, group, error)
            levels, zero, scale = self._round_group(weight, group, unit)
            error[:, group] = target[:, group] - (levels - zero) * scale
            grids.append((zero, scale))
        zeros, scales = (torch.cat(parts[::-1], 1) for parts in zip(*grids, strict=True))
        return error, zeros, scales

    def _round_group(self, weight: Tensor, group: slice, units: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Round one group [P, size, N] on several grids at once, and keep each output's best."""
        low, high, cost = weight.amin(1, keepdim=True), weight.amax(1, keepdim=True), self._cost[:, None, group]
        zeros, scales = self.grid.candidates(low, high, units, self._clips)  # [P, grids, N]
        if self._group_size > MAX_SHORT_GROUP:
            zeros, scales = _best_plain_grid(self.grid, weight, cost, zeros, scales)
        exact = torch.addcdiv(zeros[:, None], weight.contiguous()[:, :, None], scales[:, None]).flatten(2)  # in levels
        error, misses = sweep(exact, exact, self._feedback[:, group, group], self.grid.spec.max_code, self._table)
        best = ((cost @ misses.square_()).view_as(scales) * scales.square()).argmin(1, keepdim=True)
        zero, scale = zeros.gather(1, best), scales.gather(1, best)
        error = error.unflatten(2, scales.shape[1:]).take_along_dim(best[:, None], 2)[:, :, 0]
        return (torch.addcdiv(zero, weight, scale) - error).round_(), zero, scale

    def _refine(self, target: Tensor, error: Tensor, *grids: Tensor) -> None:
        """One sweep of coordinate descent, in place: each code and then each grid moves to its best, the rest held."""
        for group, zero, scale, units in zip(self._groups, *(each.split(1, 1)[::-1] for each in grids), strict=True):
            local = self._hessian[:, group, group]
            energy = energies(local)[:, :, None]
            pull = (self._hessian[:, group] @ error).div_(scale)  # minus half the error's gradient, in levels
            old = torch.addcdiv(zero, target[:, group] - error[:, group], scale).round_()
            lowered, _ = sweep(old, old + pull / energy, local / energy, self.grid.spec.max_code, self._table)
            levels = old - lowered
            pull += local @ lowered
            (_fit_line if self.grid.has_minimum else _fit_scale)(
                self.grid, levels - zero, pull, local, zero, scale, units
            )
            error[:, group] = target[:, group] - (levels - zero) * scale


def _fit_scale(
    grid: Grid, steps: Tensor, pull: Tensor, local: Tensor, zero: Tensor, scale: Tensor, units: Tensor
) -> None:
    """Move a group's scale to its best, in place. `steps` are its levels less its zero."""
    stretch = (steps * pull).sum(1, keepdim=True) / (steps * (local @ steps)).sum(1, keepdim=True)
    scale.copy_(grid.snap(scale * (1 + stretch.nan_to_num(0, 0, 0)), units))  # steps of all zeros give 0 / 0


def _fit_line(
    grid: Grid, steps: Tensor, pull: Tensor, local: Tensor, zero: Tensor, scale: Tensor, units: Tensor
) -> None:
    """The same for its scale and its minimum together. It keeps both if the nearest that can be stored are worse."""
    pushed, flat = local @ steps, local.sum((1, 2), keepdim=True)
    sloped, crossed, on_slope, on_flat = (
        each.sum(1, keepdim=True) for each in (steps * pushed, pushed, steps * pull, pull)
    )
    stretch = (on_slope * flat - on_flat * crossed) / (sloped * flat - crossed.square())
    new_scale = grid.snap(scale * (1 + stretch.nan_to_num(0, 0, 0)), units)
    stretch = new_scale / scale - 1
    minimum = grid.snap_minimums(new_scale * zero - scale * (on_flat - stretch * crossed) / flat, units)
    shift = (new_scale * zero - minimum) / scale
    gain = stretch * (2 * on_slope - stretch * sloped - 2 * shift * crossed) + shift * (2 * on_flat - shift * flat)
    zero.copy_((minimum / new_scale).where(gain > 0, zero))
    scale.copy_(new_scale.where(gain > 0, scale))


def carried_error(feedback: Tensor, part: slice, error: Tensor) -> Tensor:
    """What to add to the rows `part` so that they best make up for the `error` [P, K, N] of the rows after them."""
    owed = feedback[:, part, part.stop :] @ error[:, part.stop :]
    return torch.linalg.solve_triangular(feedback[:, part, part], owed, upper=True)


def _best_plain_grid(grid: Grid, weight: Tensor, cost: Tensor, zeros: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The grid on which rounding to nearest loses least. Over a long group, that predicts GPTQ's best."""
    errors = [cost @ grid.errors(weight, *pair) for pair in zip(zeros.split(1, 1), scales.split(1, 1), strict=True)]
    best = torch.cat(errors, 1).argmin(1, keepdim=True)
    return zeros.gather(1, best), scales.gather(1, best)
