"""Quantizing routed experts, each on its own tokens, as many at a time as fit in a bounded amount of memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from awq.quant.grid import Grid
from awq.quantize.options import Effort
from awq.quantize.run.distributed import Workers
from awq.quantize.solve.checks import naming, require_finite_inputs, require_finite_scales, require_finite_weights
from awq.quantize.solve.codes import RoundedWeight, rescaled
from awq.quantize.solve.hessian import Statistics
from awq.quantize.solve.precision import fast_fp32
from awq.quantize.solve.problem import pose, scaled
from awq.quantize.solve.refit import refit
from awq.quantize.solve.rounding import Solution, solve
from awq.quantize.solve.routing import TOKENS_AT_ONCE, RoutedExperts, Routing, rows_of
from awq.quantize.solve.scales import MAX_ROWS, search_scales, storable_in_scales
from awq.quantize.solve.solved import SolvedBlock

CHUNK_VALUES = 2**27  # of the Hessians and weights of the experts that are solved at once
# An expert with fewer tokens than this many for each input of its wider layer borrows tokens routed elsewhere. Together
# those count as one token for each input, at most.
WANTED_TOKENS = 4


class _Originals(NamedTuple):
    """The same layer of several experts."""

    names: Sequence[str]
    weights: Tensor  # [P, N, K]


class _Rounded(NamedTuple):
    weights: list[RoundedWeight]
    errors: Tensor  # [P, 2]


def sample_rows(mixture: RoutedExperts) -> Tensor:
    """Rows [n, H] from every expert's gate and up, on which to search the scales of their shared input."""
    rows = []
    for expert in range(mixture.experts.count):
        *first, _ = mixture.stored_weights(expert)
        stride = -(-sum(map(len, first)) * mixture.experts.count // MAX_ROWS)
        rows += [weight[expert % min(stride, len(weight)) :: stride] for weight in first]
    return torch.cat(rows)


class ExpertSolver:
    """Quantizes one group of experts.

    `routing` is the quantized stream's, divided by `scales` [H], and `original` has the same tokens' true inputs.
    `grids` are that of gate and up, and that of down.
    """

    def __init__(
        self,
        name: str,
        mixture: RoutedExperts,
        routing: Routing,
        original: Tensor,
        scales: Tensor,
        grids: tuple[Grid, Grid],
        effort: Effort,
        workers: Workers,
    ) -> None:
        self._name, self._mixture, self._routing, self._original = name, mixture, routing, original
        self._scales, self._grids, self._effort, self._workers = scales, grids, effort, workers
        self._inner, self._width = mixture.inner_width, mixture.width
        weights = routing.weights
        totals = torch.stack([(weights != 0).sum(1), weights.square().sum(1), weights.new_ones(len(weights))]).double()
        totals[2] *= weights.shape[1]
        totals = totals.to(workers.device)
        self._workers.add_up(totals)
        self._counts, self._all_tokens = totals[0].long().tolist(), int(totals[2, 0])
        self._usual_weight = float(totals[1].sum() / totals[0].sum().clamp(min=1)) or 1.0

    def solve(self) -> SolvedBlock:
        experts, solved = self._mixture.experts, SolvedBlock()
        size = max(1, CHUNK_VALUES // (self._inner + self._width) ** 2)
        for start in range(0, experts.count, size):
            self._solve_chunk(range(start, min(start + size, experts.count)), solved)
        needed = max(self._inner, self._width)
        solved.thin_experts = {f"{experts.module}.{e}": count for e, count in enumerate(self._counts) if count < needed}
        return solved

    def _solve_chunk(self, chunk: range, solved: SolvedBlock) -> None:
        weights = [torch.stack(same) for same in zip(*map(self._mixture.original_weights, chunk), strict=True)]
        originals = list(map(_Originals, zip(*map(self._mixture.experts.names, chunk), strict=True), weights))
        for layers in originals:
            require_finite_weights(self._name, layers.names, layers.weights)
        with naming(self._name, originals[0].names[0]):
            first = self._solve_gate_and_up(chunk, originals[:-1])
        with naming(self._name, originals[-1].names[0]):
            down = self._solve_down(chunk, originals, [each.weights for each in first])
        for layers, rounded in zip(originals, (*first, down), strict=True):
            errors = self._workers.agree(rounded.errors).tolist()
            for name, weight, (error, baseline) in zip(layers.names, rounded.weights, errors, strict=True):
                solved.weights[name], solved.errors[name] = weight.to("cpu"), (error, baseline)

    def _solve_gate_and_up(self, chunk: range, first: Sequence[_Originals]) -> list[_Rounded]:
        statistics = self._new_statistics(chunk, self._width)
        for index, x, y, weights in self._tokens(chunk, statistics):
            statistics.add(index, y, x / self._scales - y if self._effort.refits else None, weights)
        require_finite_inputs(self._name, first[0].names, statistics.total(self._workers))
        weights = torch.cat([layers.weights for layers in first], 1)
        problem = pose(weights, statistics, self._scales.expand(len(chunk), -1))
        if self._effort.refits:
            refit(problem, statistics.drift, self._workers, of_inputs=True)
        del statistics  # frees the drift
        solution = solve(problem, self._grids[0], self._effort, self._workers, guarded=True)
        inner = self._inner
        return [self._stored(layers, solution, slice(n * inner, (n + 1) * inner)) for n, layers in enumerate(first)]

    def _solve_down(
        self, chunk: range, originals: Sequence[_Originals], first: Sequence[list[RoundedWeight]]
    ) -> _Rounded:
        """The scales of down's inputs are folded into those of up, which is the last of `first`, in place."""
        down, up, statistics = originals[-1], first[-1], self._down_statistics(chunk, originals, first)
        require_finite_inputs(self._name, down.names, statistics.total(self._workers))
        problem = pose(down.weights.clone(), statistics)
        if self._effort.refits:
            refit(problem, statistics.drift, self._workers, of_inputs=False)
        del statistics
        if self._effort.scales and self._mixture.is_linear_in_up:
            wanted = search_scales(problem, self._grids[1], torch.arange(self._inner, device=self._workers.device))
            input_scales = storable_in_scales(self._workers.agree(wanted), torch.stack([each.scales for each in up]))
            up[:] = map(rescaled, up, 1 / input_scales[..., None])
            problem = scaled(problem, input_scales)
        return self._stored(
            down, solve(problem, self._grids[1], self._effort, self._workers, guarded=True), slice(None)
        )

    def _down_statistics(
        self, chunk: range, originals: Sequence[_Originals], first: Sequence[list[RoundedWeight]]
    ) -> Statistics:
        statistics, mixture = self._new_statistics(chunk, self._inner), self._mixture
        rounded = [[weight.dequantize() for weight in expert] for expert in zip(*first, strict=True)]
        with fast_fp32(self._workers.device):
            for index, x, y, weights in self._tokens(chunk, statistics):
                found, drift = mixture.gate(*mixture.raised(chunk[index], y, rounded[index])), None
                if self._effort.refits:
                    *exact, down = (layers.weights[index] for layers in originals)
                    drift = F.linear(mixture.gate(*mixture.raised(chunk[index], x, exact)) - found, down)
                statistics.add(index, found, drift, weights)
        return statistics

    def _stored(self, layers: _Originals, solution: Solution, rows: slice) -> _Rounded:
        """Some of the solution's rows, as the checkpoint will hold them."""
        codes = solution.codes.rows(rows)
        require_finite_scales(self._name, layers.names, codes)
        weights = [codes.weight(index, solution.gptq.grid) for index in range(len(layers.names))]
        return _Rounded(weights, solution.errors(rows, layers.weights))

    def _new_statistics(self, chunk: range, inputs: int) -> Statistics:
        return Statistics(len(chunk), inputs, self._width if self._effort.refits else 0, self._workers.device)

    def _tokens(self, chunk: range, statistics: Statistics) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Each expert's inputs in both streams, in pieces, and how much each counts. Adds to `statistics.tokens`."""
        device, inputs = self._workers.device, max(self._inner, self._width)
        for problem, expert in enumerate(chunk):
            weights = self._routing.weights[expert].square()
            tokens = float(weights.count_nonzero())
            others = self._all_tokens - self._counts[expert]
            borrowed = min(WANTED_TOKENS * inputs - self._counts[expert], others)
            if borrowed > 0:
                free = (weights == 0).nonzero()[:, 0]
                free = free[expert % (stride := others // borrowed) :: stride]
                share = min(1.0, inputs * stride / others)
                weights[free] = self._usual_weight * share
                tokens += len(free) * share
            statistics.tokens[problem] += tokens
            for rows in weights.nonzero()[:, 0].split(TOKENS_AT_ONCE):
                x, y = (rows_of(stream, rows, device) for stream in (self._original, self._routing.inputs))
                yield problem, x, y, weights[rows].to(device)
