"""The KL that rounding some layers would add, for each spec that they might have. It predicts what the solver does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from awq.quant.block_grid import grid_of
from awq.quant.grid import Grid
from awq.quant.spec import WeightSpec
from awq.quantize.solve.problem import pose, scaled
from awq.quantize.solve.scales import rounding_costs, search_scales
from awq.quantize.survey.watch import Sums

ROWS = 128  # of a weight, drawn by their importance
CLIPS = 6  # tried for each group

SpecLosses = dict[WeightSpec | None, float]  # in nats


def predict_losses(
    weights: Sequence[Tensor], sums: Sums, tokens: int, specs: Sequence[WeightSpec | None], channels: Tensor | None
) -> list[SpecLosses]:
    """For weights [N, K] that read one input, which takes scales that are equal wherever `channels` [K] are, or none.

    `sums` were taken in a pass over so many `tokens`, and their inputs are consumed.
    """
    assert sums.inputs is not None
    if not (whole := sums.importance.sum()) > 0:
        return [dict.fromkeys(specs, 0.0) for _ in weights]
    importances = sums.importance.split([len(weight) for weight in weights])
    shares = torch.stack([importance.sum() for importance in importances]) / whole
    problem = pose(torch.cat(list(map(_drawn, weights, importances)))[None], sums.inputs)
    grids = [grid_of(spec) for spec in specs if spec]
    middle = sorted(grids, key=lambda grid: grid.spec.group_size)[len(grids) // 2]
    if channels is not None:
        problem = scaled(problem, search_scales(problem, middle, channels, shares.repeat_interleave(ROWS)))
    costs = rounding_costs(problem.hessian, middle.spec.inputs_per_group(problem.weight.shape[2]))[0]
    errors = torch.stack([_errors(problem.weight[0], costs, grid).view(-1, ROWS).sum(1) for grid in grids], 1)
    found = (errors * shares[:, None] / (2 * ROWS * tokens)).tolist()
    measured = [dict(zip((grid.spec for grid in grids), row, strict=True)) for row in found]
    return [{spec: each[spec] if spec else 0.0 for spec in specs} for each in measured]


def _drawn(weight: Tensor, importance: Tensor) -> Tensor:
    marks = (torch.arange(ROWS, device=weight.device) + 0.5) / ROWS
    rows = torch.searchsorted(importance.cpu().cumsum(0).to(weight.device), marks * importance.sum())
    return weight[rows.clamp(max=len(weight) - 1)].float()


def _errors(weight: Tensor, costs: Tensor, grid: Grid) -> Tensor:
    """The squared errors [N] of a weight [N, K] by their `costs` [K], with each group on its best grid."""
    size = grid.spec.inputs_per_group(weight.shape[1])
    groups, clips = weight.unflatten(1, (-1, 1, size)), grid.clips(size, CLIPS, weight.device)
    units = grid.units(groups[:, :, 0])[:, :, None, None]
    zeros, scales = grid.candidates(groups.amin(3, keepdim=True), groups.amax(3, keepdim=True), units, clips)
    return grid.errors(groups, zeros, scales).mul_(costs.view(-1, 1, size)).sum(3).amin(2).sum(1)
