"""Quantizing one block: for each stage in turn, measure, refit, scale and round."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor, nn

from awq.formats.plain import Transform
from awq.hf.tree import is_within
from awq.quant.block_grid import grid_of
from awq.quant.grid import Grid
from awq.quant.spec import WeightSpec
from awq.quantize.options import Effort
from awq.quantize.run.distributed import Workers
from awq.quantize.solve import checks
from awq.quantize.solve.experts import ExpertSolver, sample_rows
from awq.quantize.solve.fp32_block import WorkingBlock
from awq.quantize.solve.hessian import Statistics
from awq.quantize.solve.observer import Observer
from awq.quantize.solve.overflow import Peaks
from awq.quantize.solve.precision import exact_fp32
from awq.quantize.solve.problem import Problem, pose, scaled, transformed
from awq.quantize.solve.refit import refit
from awq.quantize.solve.rotate.error_model import Candidate
from awq.quantize.solve.rotate.flatquant import learn
from awq.quantize.solve.rotate.hadamard import TransformProblem, stored_transform
from awq.quantize.solve.rotate.inputs import InputSampler
from awq.quantize.solve.rounding import solve
from awq.quantize.solve.routing import TOKENS_AT_ONCE, RoutedExperts, Routing
from awq.quantize.solve.scales import search_scales
from awq.quantize.solve.sensitivity import Sensitivity
from awq.quantize.solve.solved import SolvedBlock
from awq.quantize.solve.streams import BlockRunner, CalibrationBatch
from awq.quantize.solve.tune import Tuner
from awq.quantize.trace.structure import Fold, Stage, Structure
from awq.quantize.units import down_unit


@torch.no_grad()
def solve_block(
    name: str,
    index: int,
    block: nn.Module,
    structure: Structure,
    batches: Sequence[CalibrationBatch],
    specs: Mapping[str, WeightSpec],
    effort: Effort,
    workers: Workers,
    sensitivity: Sensitivity | None = None,
) -> SolvedBlock:
    """Quantize a block, which stays as it is, and move both streams of this worker's batches past it.

    `specs` has each of the structure's layers and groups of experts, and any `down_unit` that has its own.
    """
    device, stages, experts = workers.device, structure.stages, structure.experts
    if not effort.rounds:
        sources = {group.fold.source for group in experts if group.fold}
        stages = [stage for stage in stages if stage.fold and stage.fold.source not in sources]
    if any(spec.input_bits for spec in specs.values()):
        effort = replace(effort, tunes=False)  # a scale for each row is too little to tune, and the norms hold folds
    with exact_fp32(), torch.autocast(device.type, enabled=False), ExitStack() as hooks:
        working = WorkingBlock(name, block, experts, device)
        runner = BlockRunner(working.module, index, batches, device)
        mixtures = [RoutedExperts(runner, group, block, hooks) for group in experts if effort.rounds]
        return _BlockSolver(working, runner, stages, mixtures, specs, effort, workers, sensitivity).solve()


class _BlockSolver:
    """Making one passes the original stream through the block, which `solve` then changes."""

    def __init__(
        self,
        block: WorkingBlock,
        runner: BlockRunner,
        stages: Sequence[Stage],
        mixtures: Sequence[RoutedExperts],
        specs: Mapping[str, WeightSpec],
        effort: Effort,
        workers: Workers,
        sensitivity: Sensitivity | None,
    ) -> None:
        self.name, self.block, self.runner, self.sensitivity = block.name, block, runner, sensitivity
        self.grids = {name: grid_of(spec) for name, spec in specs.items()}
        self.stages, self.mixtures, self.effort, self.workers = stages, mixtures, effort, workers
        for name in (name for stage in stages for name in stage.layers):
            checks.require_finite_weights(self.name, [name], block.weight(name)[None])
        self.unseen = runner.set_aside() if effort.tunes and not mixtures else None
        # Without a refit, only the held-out batches have a quantized stream.
        self.carried = [*runner.fitted, *runner.held_out] if effort.refits else runner.held_out
        self.solved = SolvedBlock()
        self.adopted: dict[int, Tensor] = {}  # scales folded into a stage's input before its statistics, by position

        self.pending = [self._run_original_experts(mixture) for mixture in mixtures]
        rounds_inputs = any(spec.input_bits for spec in specs.values())
        with ExitStack() as hooks:
            self.observers = [Observer(runner, stage, hooks, effort.refits, rounds_inputs) for stage in stages]
            self.samplers = [InputSampler(runner, stage, workers, hooks) for stage in stages if rounds_inputs]
            self._advance_original()

    def solve(self) -> SolvedBlock:
        for position in range(len(self.stages) + 1):
            while self.pending and self.pending[0][0] <= position:
                self._solve_mixture(*self.pending.pop(0)[1:])
            if position < len(self.stages):
                with self.runner.reusing(self._finished(position)):
                    self._solve_stage(position)
        tuned = self.unseen is not None and Tuner(self.block, self.runner, self.stages, self.workers).tune(self.unseen)
        with self.runner.reusing([] if tuned else self._finished(len(self.stages) - 1)):
            self._advance_quantized()

        self.solved.weights |= {name: weight.to("cpu") for name, weight in self.block.layers.items()}
        self.solved.parameters = self.block.changed_parameters()
        return self.solved

    def _run_original_experts(self, mixture: RoutedExperts) -> tuple[int, RoutedExperts, Tensor]:
        """Run the original experts. Returns after how many stages they come, them, and their calibration inputs."""
        runner, reached = self.runner, set[nn.Module]()
        numbers = [*runner.fitted, *runner.held_out]
        with ExitStack() as hooks:
            for stage in self.stages:
                layer = self.block.module.get_submodule(stage.layers[0])
                hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: reached.add(module)))
            routing = mixture.route((number, runner.batches[number].original) for number in numbers)
        mixture.compute(routing, mixture.original_weights)
        earlier = int(self.workers.agree(torch.tensor([len(reached)], device=runner.device)))
        fitted = sum(routing.sizes[number] for number in runner.fitted)
        return min([earlier, *self._sharing(mixture)]), mixture, routing.inputs[:fitted]

    def _advance_original(self) -> None:
        runner = self.runner
        for number, batch in enumerate(runner.batches):
            batch.original = runner.keep(runner.run(number, batch.original))
            if number not in self.carried and not self.mixtures:  # frees the input
                batch.quantized = batch.original
        for mixture in self.mixtures:
            mixture.forget()

    def _advance_quantized(self) -> None:
        layers = [name for stage in self.stages for name in stage.layers]
        with ExitStack() as hooks:
            peaks = Peaks(self.block, layers, self.mixtures, self.runner.device, hooks)
            for number, batch in enumerate(self.runner.batches):
                if number in self.carried:
                    batch.quantized = self.runner.keep(self.runner.run(number, batch.quantized))
                else:
                    batch.quantized = batch.original
                peaks.add_block_output(batch.quantized)
        self.solved.past_float16 = peaks.past_float16(self.workers)

    def _finished(self, position: int) -> list[str]:
        """The block's children that hold earlier stages, and that nothing from this stage on will change."""
        later = self.stages[position:]
        changing = [name for stage in later for name in (*stage.layers, *stage.readers, stage.residual or "")]
        changing += [stage.fold.source for stage in later if stage.fold]
        changing += [mixture.experts.module for mixture in self.mixtures]
        changing += [mixture.experts.fold.source for mixture in self.mixtures if mixture.experts.fold]
        children = dict.fromkeys(name.partition(".")[0] for stage in self.stages[:position] for name in stage.layers)
        return [child for child in children if not any(is_within(name, child) for name in changing)]

    def _solve_stage(self, position: int) -> None:
        stage, workers = self.stages[position], self.workers
        originals = {name: self.block.weight(name) for name in stage.layers}
        importance = self.sensitivity.importance(stage) if self.sensitivity else None
        transform = self._round_inputs(position, importance) if self.samplers else None
        with checks.naming(self.name, stage.layers[0]):
            problem = self._pose(position, list(originals.values()), spread=transform is not None)
            if stage.fold is not None and self.effort.scales and position not in self.adopted:
                grid, importance = self._coarsest(originals, importance)
                wanted = workers.agree(search_scales(problem, grid, stage.fold.channels, importance))[0]
                problem = scaled(problem, self.block.fold(stage.fold, stage.readers, wanted)[None])
            if not self.effort.rounds:
                self.block.multiply(stage.layers, problem.input_scales)
                return
            if transform is not None:
                problem = transformed(problem, transform)
            runs = [list(names) for _, names in groupby(stage.layers, self.grids.get)]
            weights = problem.weight.split([sum(len(originals[name]) for name in names) for names in runs], 1)
            for names, weight in zip(runs, weights, strict=True):
                hessian = problem.hessian if names is runs[-1] else problem.hessian.clone()  # rounding consumes it
                self._round(names, replace(problem, weight=weight, hessian=hessian), originals, transform)

    def _coarsest(self, weights: Mapping[str, Tensor], importance: Tensor | None) -> tuple[Grid, Tensor | None]:
        """The grid with the fewest bits among some layers', and their rows' importance if all had that."""
        grid = min((self.grids[name] for name in weights), key=lambda each: each.spec.bits)
        if all(self.grids[name] == grid for name in weights):
            return grid, importance
        noise = torch.cat(
            [
                torch.full_like(w[:, 0], 4.0 ** (grid.spec.bits - self.grids[name].spec.bits))
                for name, w in weights.items()
            ]
        )
        return grid, noise if importance is None else noise * importance

    def _round(
        self, names: Sequence[str], problem: Problem, originals: dict[str, Tensor], transform: Transform | None
    ) -> None:
        """Round layers that have one grid, and let go of their `originals`."""
        grid, workers = self.grids[names[0]], self.workers
        metrics = self.sensitivity.metrics(names) if self.sensitivity else None
        solution = solve(problem, grid, self.effort, workers, metrics)
        bounds = pairwise(accumulate([len(originals[name]) for name in names], initial=0))
        for name, rows in zip(names, (slice(*pair) for pair in bounds), strict=True):
            codes = solution.codes.rows(rows)
            checks.require_finite_scales(self.name, [name], codes)
            error, baseline = workers.agree(solution.errors(rows, originals.pop(name)[None]))[0].tolist()
            self.solved.errors[name] = error, baseline
            self.block.set_layer(name, codes.weight(0, grid, transform))

    def _pose(self, position: int, weights: list[Tensor], spread: bool) -> Problem:
        """The stage's weights as one problem, refitted to the quantized stream."""
        stage, statistics = self.stages[position], self.observers[position].collect(self.workers)
        checks.require_finite_inputs(self.name, stage.layers[:1], statistics)
        problem = pose(torch.cat(weights)[None], statistics, self.adopted.get(position))
        if self.effort.refits:
            residual = stage.residual is not None
            refit(problem, statistics.drift, self.workers, of_inputs=not residual, residual=residual, spread=spread)
        return problem

    def _round_inputs(self, position: int, importance: Tensor | None) -> Transform:
        """Choose the stage's transform and fold its scales, so that its statistics are taken on rounded inputs."""
        stage = self.stages[position]
        inputs = self.samplers[position].collect()
        checks.require_finite_energies(self.name, stage.layers[:1], inputs.peaks.square().sum()[None, None])
        weight = torch.cat([self.block.weight(name) for name in stage.layers])
        if importance is not None:
            weight *= importance.sqrt()[:, None]
        channels = stage.fold.channels if stage.fold and self.effort.scales else None
        problem = TransformProblem(weight, inputs, channels, self.grids[stage.layers[0]].spec)
        start = problem.hadamard()
        chosen = Candidate(*map(self.workers.agree, learn(problem, start) if self.effort.learns else start))
        scales, transform = chosen.scales, stored_transform(chosen, problem.bits)
        if stage.fold is not None:
            scales = self.block.fold(stage.fold, stage.readers, scales)
            self._adopt(position, scales)
        self.block.round_inputs(stage.layers, scales, transform)
        return transform

    def _adopt(self, position: int, scales: Tensor) -> None:
        self.observers[position].divide_inputs(scales)
        self.adopted[position] = scales[None]

    def _solve_mixture(self, mixture: RoutedExperts, original: Tensor) -> None:
        runner, fold, name = self.runner, mixture.experts.fold, mixture.experts.module
        grids = self.grids[name], self.grids.get(down_unit(name), self.grids[name])

        def route(numbers: Sequence[int]) -> Routing:
            return mixture.route((number, runner.batches[number].quantized) for number in numbers)

        scales = torch.ones(mixture.width, dtype=torch.float32, device=runner.device)
        if fold is not None and self.effort.scales:
            scales = self._scale_mixture(mixture, fold, route(runner.fitted).inputs)
        routing = route(runner.fitted)
        found = ExpertSolver(self.name, mixture, routing, original, scales, grids, self.effort, self.workers).solve()
        self.solved.weights |= found.weights
        self.solved.errors |= found.errors
        self.solved.thin_experts |= found.thin_experts

        def rounded(expert: int) -> list[Tensor]:
            return [found.weights[name].to(runner.device).dequantize() for name in mixture.experts.names(expert)]

        del routing, original
        mixture.compute(route(self.carried), rounded)

    def _scale_mixture(self, mixture: RoutedExperts, fold: Fold, inputs: Tensor) -> Tensor:
        """One set of scales serves all the experts, and a shared one, and is undone in the router."""
        statistics = Statistics(1, mixture.width, 0, self.runner.device)
        for part in inputs.split(TOKENS_AT_ONCE):
            statistics.add(0, self.runner.fetch(part), None, None)
        statistics.tokens += len(inputs)
        rows, name = sample_rows(mixture).to(self.runner.device).float()[None], mixture.experts.module
        checks.require_finite_inputs(self.name, [name], statistics.total(self.workers))
        with checks.naming(self.name, name):
            wanted = self.workers.agree(search_scales(pose(rows, statistics), self.grids[name], fold.channels))[0]
        scales = self.block.fold(fold, mixture.experts.readers, wanted)
        for position in self._sharing(mixture):
            self._adopt(position, scales)
        return scales

    def _sharing(self, mixture: RoutedExperts) -> list[int]:
        fold = mixture.experts.fold
        return [p for p, stage in enumerate(self.stages) if fold and stage.fold and stage.fold.source == fold.source]
