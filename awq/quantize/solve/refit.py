"""Moving weights so that they undo the errors of the layers that were quantized before them, by ridge regression."""

import torch
from torch import Tensor

from awq.quantize.run.distributed import Workers
from awq.quantize.solve.hessian import cholesky, damp, energies
from awq.quantize.solve.problem import DAMPING, Problem

RESIDUAL_DAMPING = 16.0  # in place of DAMPING: a layer's inputs explain little of the residual stream's error
# Of the mean energy, for a refit ahead of a transform. That spreads a weight over its whole row, so a large one costs
# precision however weak its channel is.
SPREAD_DAMPING = 1e-6


def refit(
    problem: Problem, drift: Tensor, workers: Workers, *, of_inputs: bool, residual: bool = False, spread: bool = False
) -> None:
    """Move the problem's weights in place, to undo the `drift` [P, M, K] of the statistics that it was posed with.

    The drift was taken on the layer's inputs, on its outputs, or on the `residual` stream that it adds them to.
    """
    hessian, inputs_per_token = problem.hessian.clone(), problem.inputs_per_token
    if residual:
        damp(hessian, (RESIDUAL_DAMPING - DAMPING) * inputs_per_token / (1 + DAMPING * inputs_per_token))
    if spread:
        energies(hessian).add_(SPREAD_DAMPING * energies(hessian).mean(1, keepdim=True))
    root = cholesky(hessian)

    def solve(rows: Tensor) -> list[Tensor]:
        half = torch.linalg.solve_triangular(root, rows.mT, upper=False)
        return [torch.linalg.solve_triangular(root.mT, half, upper=True).mT]

    change = torch.zeros_like(drift)
    workers.share_rows(solve, drift, [change])
    problem.weight.add_(problem.weight @ change if of_inputs else change)
