"""The two passes. They hold one block at a time, and keep each block's input and findings on disk."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from awq.hf.ends import embedding_width
from awq.hf.experts import parked_copy
from awq.hf.tasks import Extra
from awq.hf.tree import weight_of
from awq.quant.spec import WeightSpec
from awq.quantize.job import Job
from awq.quantize.options import Effort
from awq.quantize.plan import Plan
from awq.quantize.solve import checks
from awq.quantize.solve.routing import RoutedExperts, Routing
from awq.quantize.solve.sensitivity import Sensitivity, repeatable_gradients
from awq.quantize.solve.streams import BlockRunner, CalibrationBatch
from awq.quantize.survey import ends
from awq.quantize.survey.experts import ExpertGradients
from awq.quantize.survey.losses import SpecLosses, predict_losses
from awq.quantize.survey.spill import Spill
from awq.quantize.survey.watch import Sums, Watch
from awq.quantize.trace.blocks import find_blocks
from awq.quantize.trace.structure import Stage, Structure
from awq.quantize.units import down_unit
from awq.support.progress import progress

MAX_METRIC_OUTPUTS = 3  # for each input; that takes in a fused projection of queries, keys and values
SPILLED = torch.bfloat16


def spill_bytes(model: PreTrainedModel, plan: Plan, effort: Effort, tokens: int) -> int:
    """About what a survey keeps on disk, if there is one: each block's input, and its layers' metrics."""
    if not (effort.weighs_outputs or plan.needs_outline):
        return 0
    width = embedding_width(model)
    inputs = len(find_blocks(model)) * min(tokens, effort.survey_tokens) * width * SPILLED.itemsize
    shapes = [shape for unit in plan.units.values() if len(unit.layers) == 1 for shape in unit.layers.values()]
    metrics = sum(outputs**2 for outputs, inputs in shapes if outputs <= inputs) * torch.float32.itemsize
    return inputs + metrics * effort.weighs_outputs


class _Open(NamedTuple):
    runner: BlockRunner
    structure: Structure
    mixtures: list[tuple[RoutedExperts, Routing]]


class Survey:
    """What the passes find. With `measures`, that includes the `losses` of the plan's choices and the `end_sums`."""

    def __init__(self, job: Job, spill: Spill, measures: bool) -> None:
        self._job, self._spill, self._measures = job, spill, measures
        self.losses: dict[tuple[str, ...], SpecLosses] = {}
        self.end_sums: dict[str, Sums] = {}
        self._tokens = 0

    def run(self, input_ids: Sequence[Tensor], first: int, extras: Sequence[Extra] = ()) -> None:
        """Survey the blocks from the `first` on, with some of the calibration batches. The workers share those."""
        job, workers = self._job, self._job.workers
        stride = -(-sum(ids.numel() for ids in input_ids) // job.effort.survey_tokens)
        chosen = input_ids[::stride]
        self._tokens, seeds = sum(ids.numel() for ids in chosen), range(workers.rank, len(chosen), workers.size)
        chosen, count = [chosen[seed] for seed in seeds], len(job.blocks())
        batches = job.embed(((ids, False) for ids in chosen), extras and [extras[seed * stride] for seed in seeds])
        at_encoder: dict[int, list[Tensor]] = {}  # the gradients at its output, by the decoder's first block
        with job.exactly(), progress("Surveying", 2 * count - first, "block") as bar:
            for index in range(count):
                if any((entry := batch.calls[index].entry) and not entry.is_added for batch in batches):
                    at_encoder[index] = self._leave_head([batch.original for batch in batches], seeds)[0]
                self._go_forward(index, batches)
                bar.update()
            gradients, head_sums = self._leave_head([batch.original for batch in batches], seeds)
            for index in reversed(range(first, count)):
                gradients = self._go_back(index, batches, at_encoder.pop(index + 1, gradients))
                bar.update()
            if self._measures:
                self._reach_ends(chosen, gradients, head_sums)

    def sensitivity(self, index: int) -> Sensitivity:
        found = self._spill.get(("found", index))
        return Sensitivity({name: tensor.to(self._job.device).float() for name, tensor in found.items()})

    def _go_forward(self, index: int, batches: Sequence[CalibrationBatch]) -> None:
        for batch in batches:
            batch.enter(index)
        self._spill.put(("input", index), {str(n): batch.original.to(SPILLED) for n, batch in enumerate(batches)})
        with self._opened(index, batches) as (runner, *_):
            for number, batch in enumerate(batches):
                batch.original = batch.quantized = runner.keep(runner.run(number, batch.original))

    def _leave_head(self, outputs: list[Tensor], seeds: Sequence[int]) -> tuple[list[Tensor], Sums | None]:
        job = self._job
        chain, name = job.runnable_chain(), job.plan.ends.head if self._measures else None
        return ends.from_logits(chain, chain.model.get_submodule(name) if name else None, outputs, seeds, job.device)

    def _go_back(self, index: int, batches: Sequence[CalibrationBatch], gradients: list[Tensor]) -> list[Tensor]:
        """The gradients at a block's input, from those at its output."""
        job, name, inputs = self._job, self._job.blocks()[index], self._spill.get(("input", index))
        for number, batch in enumerate(batches):
            batch.original = batch.quantized = inputs.pop(str(number))

        def through_block(number: int) -> Tensor:
            with repeatable_gradients(job.device):
                hidden = batches[number].original.to(job.device, torch.float32).requires_grad_()
                return torch.autograd.grad(runner.run(number, hidden), hidden, gradients[number])[0]

        with self._opened(index, batches) as (runner, structure, mixtures), ExitStack() as hooks:
            experts = {f"{name}.{each[0].experts.module}": ExpertGradients(runner, *each, hooks) for each in mixtures}
            for number in runner.fitted if experts else ():
                through_block(number)
            for unit, each in experts.items():
                self._pass_experts(unit, each)

            watches = [
                self._watch(name, runner, stage, stage is structure.stages[0], hooks) for stage in structure.stages
            ]
            earlier = []
            for number in runner.fitted:
                earlier.append(through_block(number))
                for watch in watches:
                    watch.add()
            found: dict[str, Tensor] = {}
            for stage in structure.stages:
                found |= self._finish(name, runner, stage, watches.pop(0))
        self._spill.put(("found", index), found if job.effort.weighs_outputs else {})
        return earlier

    def _pass_experts(self, unit: str, gradients: ExpertGradients) -> None:
        units = unit, down_unit(unit) if down_unit(unit) in self._job.plan.units else unit
        found = gradients.go_back(list(map(self._choices, units)), self._tokens, self._job.workers)
        for name, losses in zip(units, found, strict=True):
            for spec, loss in losses.items():
                total = self.losses.setdefault((name,), {})
                total[spec] = total.get(spec, 0) + loss

    def _watch(self, block: str, runner: BlockRunner, stage: Stage, is_first: bool, hooks: ExitStack) -> Watch:
        """An MLP's inner outputs get no metric: each matters on other tokens, so their errors hardly combine."""
        shapes = {name: weight_of(runner.block, name).shape for name in stage.layers}
        most = (MAX_METRIC_OUTPUTS if is_first else 1) if self._job.effort.weighs_outputs else 0
        with_metrics = [name for name, (outputs, inputs) in shapes.items() if outputs <= most * inputs]
        layers = {name: runner.block.get_submodule(name) for name in stage.layers}
        return Watch(layers, bool(self._choices(f"{block}.{stage.layers[0]}")), with_metrics, hooks)

    def _finish(self, block: str, runner: BlockRunner, stage: Stage, watch: Watch) -> dict[str, Tensor]:
        """Predicts the stage's losses, and returns its part of a `Sensitivity`."""
        workers, names = self._job.workers, tuple(f"{block}.{layer}" for layer in stage.layers)
        sums = watch.sums.total(workers)
        metrics = {name: metric.total(workers) for name, metric in watch.metrics.items()}
        weights = [weight_of(runner.block, layer) for layer in stage.layers]
        found = Sensitivity.describe(
            dict(zip(stage.layers, sums.importance.split([len(w) for w in weights]), strict=True)), metrics
        )
        if sums.inputs is not None:
            checks.require_finite_weights(block, stage.layers[:1], torch.cat(weights)[None])
            checks.require_finite_inputs(block, stage.layers[:1], sums.inputs)
            channels = stage.fold.channels if stage.fold and self._job.effort.scales else None
            # vLLM fuses a stage's layers, so they share a choice. llama.cpp doesn't.
            parts = (
                {(name,): w for name, w in zip(names, weights, strict=True)}
                if self._job.plan.is_gguf
                else {names: torch.cat(weights)}
            )
            with checks.naming(block, stage.layers[0]):
                losses = predict_losses([*parts.values()], sums, self._tokens, self._choices(names[0]), channels)
            self.losses.update(zip(parts, losses, strict=True))
        return found

    def _reach_ends(self, input_ids: Sequence[Tensor], gradients: list[Tensor], head_sums: Sums | None) -> None:
        job = self._job
        (embedding, head, are_tied), chain = job.plan.ends, job.runnable_chain()
        if head and head_sums:
            self.end_sums[head] = head_sums.total(job.workers)
        if embedding:
            sums = ends.to_embedding(chain, chain.model.get_submodule(embedding), input_ids, gradients).total(
                job.workers
            )
            self.end_sums[embedding] = ends.joined(sums, self.end_sums.pop(head)) if are_tied and head else sums
        for name, sums in self.end_sums.items():
            if choices := self._choices(name):
                (self.losses[name,],) = predict_losses(
                    [weight_of(chain.model, name)], copy.deepcopy(sums), self._tokens, choices, None
                )

    def _choices(self, unit: str) -> list[WeightSpec | None]:
        return self._job.plan.choices.get(unit, []) if self._measures else []

    @contextmanager
    def _opened(self, index: int, batches: Sequence[CalibrationBatch]) -> Iterator[_Open]:
        """The original block, ready to run on the batches."""
        _, block, structure = self._job.open_block(index)
        runner = BlockRunner(parked_copy(block, structure.experts, self._job.device), index, batches, self._job.device)
        with ExitStack() as hooks:
            mixtures = []
            for group in structure.experts:
                mixture = RoutedExperts(runner, group, block, hooks)
                routing = mixture.route((number, batch.original) for number, batch in enumerate(batches))
                mixture.compute(routing, mixture.original_weights)
                mixtures.append((mixture, routing))
            yield _Open(runner, structure, mixtures)
