"""The KL that rounding some layers would add, for each spec that they might have. It predicts what the solver does."""

from collections.abc import Sequence

import torch
from torch import Tensor

from awq.quant.grid import Grid
from awq.quant.spec import WeightSpec
from awq.quantize.solve.gptq import clips_to_try
from awq.quantize.solve.problem import pose, scaled
from awq.quantize.solve.scales import rounding_costs, search_scales
from awq.quantize.survey.watch import Sums

ROWS = 128  # of a weight, drawn by their importance
CLIPS = 6  # tried for each group


def predict_losses(
    weight: Tensor, sums: Sums, tokens: int, specs: Sequence[WeightSpec | None], channels: Tensor | None
) -> dict[WeightSpec | None, float]:
    """For a weight [N, K], in nats. Its inputs take scales that are equal wherever `channels` [K] are, or none.

    `sums` were taken in a pass over so many `tokens`, and their inputs are consumed.
    """
    assert sums.inputs is not None
    if not (whole := sums.importance.sum()) > 0:
        return dict.fromkeys(specs, 0.0)
    marks = (torch.arange(ROWS, device=weight.device) + 0.5) / ROWS
    rows = torch.searchsorted(sums.importance.cpu().cumsum(0).to(weight.device), marks * whole).clamp(
        max=len(weight) - 1
    )
    problem = pose(weight[rows].float()[None], sums.inputs)
    grids = [Grid(spec) for spec in specs if spec]
    middle = sorted(grids, key=lambda grid: grid.spec.group_size)[len(grids) // 2]
    if channels is not None:
        problem = scaled(problem, search_scales(problem, middle, channels))
    costs = rounding_costs(problem.hessian, middle.spec.inputs_per_group(weight.shape[1]))[0]
    found = torch.stack([_error(problem.weight[0], costs, grid) for grid in grids]) / (2 * ROWS * tokens)
    losses = dict(zip((grid.spec for grid in grids), found.tolist(), strict=True))
    return {spec: losses[spec] if spec else 0.0 for spec in specs}


def _error(weight: Tensor, costs: Tensor, grid: Grid) -> Tensor:
    """The squared errors of a weight [N, K] by their `costs` [K], with each group on its best grid."""
    size = grid.spec.inputs_per_group(weight.shape[1])
    groups, clips = weight.unflatten(1, (-1, 1, size)), clips_to_try(grid, size, CLIPS, weight.device)
    zeros, scales = grid.candidates(groups.amin(3, keepdim=True), groups.amax(3, keepdim=True), clips)
    errors = (grid.nearest(groups / scales, zeros) * scales - groups).square_().mul_(costs.view(-1, 1, size))
    return errors.sum(3).amin(2).sum()
