"""From sums to codes: refitting, scaling and rounding weights [P, N, K] that share their inputs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from awq.formats.plain import Transform
from awq.quantize.effort import Effort
from awq.quantize.gram import cholesky, damp, energies, factorize, reorder, transform, transform_rows
from awq.quantize.inputs import inverse_factors
from awq.quantize.precision import fast_fp32
from awq.quantize.rounding import Codes, Rounder, carried_error, round_to_nearest
from awq.quantize.scaling import search_scales
from awq.quantize.statistics import Sums
from awq.quantize.team import Team

# Damping, as a share of the typical channel's energy, is these factors times the inputs per calibration token:
# the less text there is, the less its correlations are trusted.
DAMPING = 4.0
RESIDUAL_DAMPING = 16.0  # for the refit only: a layer's inputs explain little of the residual stream's error
# Of the mean energy, for a refit ahead of a transform. That spreads a weight over its whole row, so a large one costs
# precision however quiet its channel is.
SPREAD_DAMPING = 1e-6
OUTPUT_PARTS = 8  # in which rows are rounded when later ones make up for earlier ones
MEASURED_ROWS = 256  # of a layer, evenly spaced, for its error figures


class Solver:
    """One solve, which consumes `sums` and `weight`. Call the methods in their order; only `round` is needed."""

    def __init__(self, weight: Tensor, sums: Sums, group_size: int, effort: Effort, team: Team) -> None:
        self.weight = weight
        self._sums, self._group_size, self._effort, self._team = sums, group_size, effort, team
        self._inputs_per_token = weight.shape[2] / sums.tokens.clamp(min=1)
        self._scales = weight.new_ones(len(weight), weight.shape[2])
        self._weight_factors: list[Tensor] = []
        damp(sums.gram, DAMPING * self._inputs_per_token)

    def adopt_scales(self, scales: Tensor) -> None:
        """The sums were taken on inputs that were already divided by `scales` [P, K]."""
        self.weight *= scales[:, None]
        self._scales = scales

    def refit(self, *, of_inputs: bool, residual: bool = False, spread: bool = False) -> None:
        """Move the weights to undo the drift, by ridge regression. The drift was taken on the inputs or the outputs."""
        gram, drift = self._sums.gram.clone(), self._sums.drift
        if residual:
            damp(gram, (RESIDUAL_DAMPING - DAMPING) * self._inputs_per_token / (1 + DAMPING * self._inputs_per_token))
        if spread:
            energies(gram).add_(SPREAD_DAMPING * energies(gram).mean(1, keepdim=True))
        root = cholesky(gram)

        def solve(rows: Tensor) -> list[Tensor]:
            half = torch.linalg.solve_triangular(root, rows.mT, upper=False)
            return [torch.linalg.solve_triangular(root.mT, half, upper=True).mT]

        change = torch.zeros_like(drift)
        self._team.share_rows(solve, drift, [change])
        self.weight += self.weight @ change if of_inputs else change
        self._sums.drift = drift.new_empty(len(drift), 0, drift.shape[2])

    def search_scales(self, channels: Tensor, importance: Tensor | None = None) -> Tensor:
        return self._team.agree(search_scales(self.weight, self._sums.gram, self._group_size, channels, importance))

    def scale(self, scales: Tensor) -> None:
        """The inputs have been divided by `scales` [P, K]."""
        self._sums.divide_inputs(scales)
        self.adopt_scales(scales)

    def transform(self, by: Transform) -> None:
        """The codes will multiply transformed inputs. The damping came first, while it could tell outliers apart."""
        self._weight_factors = [factor.T for factor in inverse_factors(by)]
        transform(self._sums.gram, by.left, by.right)
        transform_rows(self.weight, *self._weight_factors)

    def round(self, metrics: Mapping[tuple[int, int], Tensor] | None = None, *, guarded: bool = False) -> Codes:
        """`metrics` has, for some ranges of rows, how the errors of those outputs count together [1, rows, rows].

        If `guarded`, a row that comes out worse than by rounding to nearest is rounded to nearest.
        """
        self._rounder = Rounder(self._sums.gram, self._group_size, self._effort.grids, self._effort.sweeps)
        solve = self._round_guarded if guarded else self._rounder
        codes = Codes.blank(self.weight, self._group_size)
        if not metrics:
            self._team.share_rows(solve, self.weight, codes)
            return codes
        plain = torch.ones(self.weight.shape[1], dtype=torch.bool, device=self.weight.device)
        for (start, end), metric in metrics.items():
            plain[start:end] = False
            self._round_together(metric, start, codes)
        if plain.any():
            self._round_rows(plain.nonzero()[:, 0], self.weight[:, plain], codes)
        return codes

    def errors(self, codes: Codes, rows: slice, original: Tensor) -> Tensor:
        """The relative output errors [P, 2] of one layer's `rows`, and of its `original` rounded to nearest."""
        stride = -(-original.shape[1] // MEASURED_ROWS)
        original = original[:, ::stride].float()
        target = self.weight[:, rows][:, ::stride]
        found = Codes(*(tensor[:, rows][:, ::stride] for tensor in codes)).dequantize()
        nearest = round_to_nearest(original, self._group_size).dequantize()
        plain_error = (original - nearest) * self._scales[:, None]
        if self._weight_factors:
            transform_rows(plain_error, *self._weight_factors)
        parts = (target - found, plain_error, target)
        with fast_fp32(target.device):
            *wrong, whole = (self._rounder.output_energy(part).sum(1) for part in parts)
        return (torch.stack(wrong, 1) / whole[:, None]).nan_to_num(0, 0, 0).clamp(min=0).sqrt()

    def _round_guarded(self, weight: Tensor) -> Codes:
        both = self._rounder(weight), round_to_nearest(weight, self._group_size)
        ours, plain = (self._rounder.output_energy(weight - codes.dequantize())[..., None] for codes in both)
        return Codes(*(found.where(ours <= plain, nearest) for found, nearest in zip(*both, strict=True)))

    def _round_together(self, metric: Tensor, start: int, codes: Codes) -> None:
        """Error feedback from output to output, just as from input to input, but a part of the rows at a time."""
        order = self._team.agree(energies(metric).argsort(dim=1, stable=True))
        feedback, _ = factorize(reorder(metric, order))
        rows = start + order[0]
        error = self.weight[:, rows]
        size = -(-len(rows) // OUTPUT_PARTS)
        for first in reversed(range(0, len(rows), size)):
            part = slice(first, first + size)
            aim = error[:, part] + carried_error(feedback, part, error)
            error[:, part] -= self._round_rows(rows[part], aim, codes).dequantize()

    def _round_rows(self, rows: Tensor, aim: Tensor, codes: Codes) -> Codes:
        found = Codes.blank(aim, self._group_size)
        self._team.share_rows(self._rounder, aim, found)
        for whole, part in zip(codes, found, strict=True):
            whole[:, rows] = part
        return found
