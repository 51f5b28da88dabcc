"""Rounding a problem with GPTQ, its rows shared among the workers, and measuring the result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from awq.quant.grid import Grid
from awq.quantize.options import Effort
from awq.quantize.run.distributed import Workers
from awq.quantize.solve.gptq import Codes, Gptq, carried_error, round_to_nearest
from awq.quantize.solve.hessian import energies, factorize, reorder
from awq.quantize.solve.precision import fast_fp32
from awq.quantize.solve.problem import Problem

OUTPUT_PARTS = 8  # in which rows are rounded when later ones make up for earlier ones
MEASURED_ROWS = 256  # of a layer, evenly spaced, for its error figures

Metrics = Mapping[tuple[int, int], Tensor]  # for ranges of rows, how those outputs' errors combine [1, rows, rows]


@dataclass(frozen=True)
class Solution:
    codes: Codes
    problem: Problem
    gptq: Gptq

    def errors(self, rows: slice, original: Tensor) -> Tensor:
        """The relative output errors [P, 2] of one layer's `rows`, and of its `original` rounded to nearest."""
        grid, measured = self.gptq.grid, slice(None, None, -(-original.shape[1] // MEASURED_ROWS))
        original, target = original[:, measured].float(), self.problem.weight[:, rows][:, measured]
        ours = target - self.codes.rows(rows).rows(measured).dequantize(grid)
        plain = self.problem.as_seen(original - round_to_nearest(original, grid).dequantize(grid))
        with fast_fp32(target.device):
            *wrong, whole = (self.gptq.output_energy(part).sum(1) for part in (ours, plain, target))
        return (torch.stack(wrong, 1) / whole[:, None]).nan_to_num(0, 0, 0).clamp(min=0).sqrt()


def solve(
    problem: Problem,
    grid: Grid,
    effort: Effort,
    workers: Workers,
    metrics: Metrics | None = None,
    *,
    guarded: bool = False,
) -> Solution:
    """Round the problem, whose Hessian is consumed. If `guarded`, no row is worse than by rounding to nearest."""
    gptq, weight = Gptq(problem.hessian, grid, effort.grids, effort.sweeps), problem.weight
    method: Callable[[Tensor], Codes] = partial(_guarded, gptq) if guarded else gptq

    def round_rows(rows: Tensor) -> Codes:
        found = Codes.blank(rows, grid)
        workers.share_rows(method, rows, found)
        return found

    if not metrics:
        return Solution(round_rows(weight), problem, gptq)

    codes = Codes.blank(weight, grid)

    def place(rows: Tensor, aim: Tensor) -> Codes:
        for whole, part in zip(codes, found := round_rows(aim), strict=True):
            whole[:, rows] = part
        return found

    alone = torch.ones(weight.shape[1], dtype=torch.bool, device=weight.device)
    for (start, end), metric in metrics.items():
        alone[start:end] = False
        # The GPTQ update from output to output, just as from input to input, but a part of the rows at a time.
        order = workers.agree(energies(metric).argsort(dim=1, stable=True))
        feedback, _ = factorize(reorder(metric, order))
        rows, size = start + order[0], -(-(end - start) // OUTPUT_PARTS)
        error = weight[:, rows]
        for first in reversed(range(0, len(rows), size)):
            part = slice(first, first + size)
            error[:, part] -= place(rows[part], error[:, part] + carried_error(feedback, part, error)).dequantize(grid)
    if alone.any():
        place(alone.nonzero()[:, 0], weight[:, alone])
    return Solution(codes, problem, gptq)


def _guarded(gptq: Gptq, weight: Tensor) -> Codes:
    both = gptq(weight), round_to_nearest(weight, gptq.grid)
    ours, plain = (gptq.output_energy(weight - codes.dequantize(gptq.grid))[..., None] for codes in both)
    return Codes(*(found.where(ours <= plain, nearest) for found, nearest in zip(*both, strict=True)))
