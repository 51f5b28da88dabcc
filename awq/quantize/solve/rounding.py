"""Rounding a problem with GPTQ, its rows shared among the workers, and measuring the result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from awq.quant.grid import Grid
from awq.quantize.options import Effort
from awq.quantize.run.distributed import Workers
from awq.quantize.solve.codes import Codes, round_to_nearest
from awq.quantize.solve.gptq import Gptq, carried_error
from awq.quantize.solve.hessian import energies, factorize, reorder
from awq.quantize.solve.precision import fast_fp32
from awq.quantize.solve.problem import Problem

MIN_PARTS = 2
MEASURED_ROWS = 256  # of a layer, evenly spaced, for its error figures

Metrics = Mapping[tuple[int, int], Tensor]  # for ranges of rows, how those outputs' errors combine [1, rows, rows]


class _LayerRows(NamedTuple):
    """One layer's rows, by rising weight in its metric."""

    rows: Tensor  # [n], within the problem
    feedback: Tensor  # [1, n, n]
    error: Tensor  # [1, n, K]: a row's weights, less their rounded values once it has them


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

    # The GPTQ update from output to output, just as from input to input, but a part of each layer's rows at a time.
    codes, layers = Codes.blank(weight, grid), []
    alone = torch.ones(weight.shape[1], dtype=torch.bool, device=weight.device)
    for (start, end), metric in metrics.items():
        alone[start:end] = False
        order = workers.agree(energies(metric).argsort(dim=1, stable=True))
        layers.append(_LayerRows(start + order[0], factorize(reorder(metric, order))[0], weight[:, start + order[0]]))
    # Each part costs a pass over all the inputs, so a layer that narrows them has fewer.
    count = max(MIN_PARTS, effort.output_parts * min(weight.shape[1:]) // weight.shape[2])
    without_metric = alone.nonzero()[:, 0].tensor_split(count)
    for index in reversed(range(count)):
        parts = [
            (layer, slice(len(layer.rows) * index // count, len(layer.rows) * (index + 1) // count)) for layer in layers
        ]
        others = without_metric[index]
        rows = torch.cat([*(layer.rows[part] for layer, part in parts), others])
        if not len(rows):
            continue
        aims = [layer.error[:, part] + carried_error(layer.feedback, part, layer.error) for layer, part in parts]
        for whole, found in zip(codes, rounded := round_rows(torch.cat([*aims, weight[:, others]], 1)), strict=True):
            whole[:, rows] = found
        values = rounded.dequantize(grid).split([*(aim.shape[1] for aim in aims), len(others)], 1)
        for (layer, part), value in zip(parts, values, strict=False):
            layer.error[:, part] -= value
    return Solution(codes, problem, gptq)


def _guarded(gptq: Gptq, weight: Tensor) -> Codes:
    both = gptq(weight), round_to_nearest(weight, gptq.grid)
    ours, plain = (gptq.output_energy(weight - codes.dequantize(gptq.grid)) for codes in both)
    is_better = (ours <= plain)[..., None]
    chosen = (
        found.flatten(2).where(is_better, other.flatten(2)).view_as(found) for found, other in zip(*both, strict=True)
    )
    return Codes(*chosen)
