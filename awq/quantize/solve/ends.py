"""Quantizing the embedding or the head. It comes before the blocks, whose refits then make up for its errors."""

import torch
from torch import Tensor

from awq.quant.grid import Grid
from awq.quantize.options import Effort
from awq.quantize.run.distributed import Workers
from awq.quantize.solve import checks
from awq.quantize.solve.codes import RoundedWeight
from awq.quantize.solve.hessian import Statistics
from awq.quantize.solve.problem import pose
from awq.quantize.solve.rounding import solve


def solve_end(
    name: str, weight: Tensor, statistics: Statistics, grid: Grid, effort: Effort, workers: Workers
) -> RoundedWeight:
    """It takes no scales for its channels: a tied weight has nowhere to fold them."""
    checks.require_finite_weights("", [name], weight[None])
    checks.require_finite_inputs("", [name], statistics)
    with checks.naming("", name):
        solution = solve(pose(weight.to(torch.float32, copy=True)[None], statistics), grid, effort, workers)
    checks.require_finite_scales("", [name], solution.codes)
    return solution.codes.weight(0, grid)
