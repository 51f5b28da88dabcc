"""The one way that a model is quantized: block by block, into a sink. It holds the weights of one block at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple, Protocol, TypeVar

import torch

from awq.errors import InputError
from awq.quantize.calibration import Samples, pack_samples, unpack_samples
from awq.quantize.job import FinishedBlock, Job
from awq.quantize.outline import Outline, make_outline
from awq.quantize.solve.streams import CalibrationBatch, Streams
from awq.quantize.survey.passes import Survey
from awq.quantize.survey.spill import Spill
from awq.support.messages import get_logger
from awq.support.sizes import size

logger = get_logger(__name__)

Outcome_co = TypeVar("Outcome_co", covariant=True)
# Each block, with every batch's streams after it. A sink lets go of both before it asks for the next.
Blocks = Iterator[tuple[FinishedBlock, list[Streams]]]


class Start(NamedTuple):
    """Where a run begins, or goes on."""

    samples: Samples
    done: int  # the number of blocks that the sink has already
    streams: list[Streams]  # as they left the last of those; the pipeline empties the list
    outline: Outline | None = None  # if the sink has it already


class Sink(Protocol[Outcome_co]):
    """Where quantized blocks go. Only the first worker has one."""

    scratch: Path | None  # a folder for temporary files; None for the system's

    def start(self) -> Start: ...

    def keep(self, outline: Outline) -> None:
        """Take the outline, which comes before the first block."""

    def write(self, start: Start, blocks: Blocks) -> Outcome_co:
        """Take the remaining blocks, each of which is solved when it is asked for."""


def quantize(job: Job, sink: Sink[Outcome_co]) -> Outcome_co:
    """Run the job, alone or as the first of several workers."""
    workers = job.workers
    with workers.together():
        start = sink.start()
    tensors, facts = pack_samples(start.samples)
    workers.gather([start.done, facts, start.outline.choices if start.outline else None])
    for rank in range(1, workers.size):
        workers.move(tensors, 0, rank)
        workers.move(start.outline.ends if start.outline else {}, 0, rank)
    with TemporaryFile(dir=sink.scratch) as file:
        survey = _prepare(job, start, Spill(file), sink.keep)
        return sink.write(start, _solve(job, start, _batches(job, start), survey))


def assist(job: Job) -> None:
    """Take part in `quantize`, as any worker but the first."""
    workers = job.workers
    with workers.together():
        job.blocks()
    done, facts, choices = workers.gather(None)[0]
    tensors, ends = (dict(workers.move(None, 0, workers.rank) or {}) for _ in range(2))
    start = Start(unpack_samples(tensors, facts), done, [], None if choices is None else Outline(choices, ends))
    with TemporaryFile() as file:
        survey = _prepare(job, start, Spill(file), lambda _: None)
        deque(_solve(job, start, _batches(job, start), survey), maxlen=0)


def _prepare(job: Job, start: Start, spill: Spill, keep: Callable[[Outline], None]) -> Survey | None:
    """Gives the job its outline, if it needs one. Returns the survey, if the blocks' solver needs that."""
    effort, outline, workers = job.effort, start.outline, job.workers
    where = str(job.device) if workers.size == 1 else f"{workers.size} workers"
    tokens = sum(batch.numel() for batch in start.samples.batches)
    logger.info("Quantizing on %s with %s and %d calibration tokens.", where, _aim(job), tokens)
    job.blocks()  # running the model may take its ends out of the plan
    measures = job.plan.needs_outline and outline is None
    weighs = effort.weighs_outputs and not job.options.scale_only and start.done < len(job.blocks())
    if (measures or weighs or effort.tunes or effort.learns) and torch.is_inference_mode_enabled():
        raise InputError("These settings take gradients. Quantize outside torch.inference_mode().")
    survey = Survey(job, spill, measures)
    if measures or weighs:
        survey.run(start.samples.batches, start.done, start.samples.extras)
    if measures:
        keep(outline := make_outline(job, survey))
    if outline is not None:
        outline.apply(job)
    return survey if weighs else None


def _aim(job: Job) -> str:
    plan, spec = job.plan, job.plan.recipe.default
    if plan.budget is not None:
        return f"a budget of {size(plan.budget)}"
    if job.options.mix:
        return f"the type {job.options.mix}"
    return f"the scheme {spec.scheme}" if spec.input_bits else f"{spec.bits} bits, group size {spec.group_size}"


def _batches(job: Job, start: Start) -> list[CalibrationBatch]:
    """This worker's batches, as they enter the first block that remains. It has every `size`th, from its rank on."""
    workers, samples = job.workers, start.samples
    everything = [*((ids, False) for ids in samples.batches), *((ids, True) for ids in samples.held_out)]
    batches = job.embed(everything[workers.rank :: workers.size], samples.extras[workers.rank :: workers.size])
    for number in range(samples.batch_count if start.done else 0):
        stored = start.streams.pop(0).named() if workers.is_first else None
        if ours := workers.move(stored, 0, number % workers.size):
            batch = batches[number // workers.size]
            batch.original, batch.quantized = Streams.from_named(ours)
    return batches


def _solve(job: Job, start: Start, batches: list[CalibrationBatch], survey: Survey | None) -> Blocks:
    for index in range(start.done, len(job.blocks())):
        yield (
            job.solve(index, batches, survey.sensitivity(index) if survey else None),
            _collect_streams(job, start.samples, batches),
        )


def _collect_streams(job: Job, samples: Samples, batches: list[CalibrationBatch]) -> list[Streams]:
    """All workers' streams, for the first worker."""
    workers, streams = job.workers, []
    for number in range(samples.batch_count):
        owner, ours = number % workers.size, None
        if owner == workers.rank:
            batch = batches[number // workers.size]
            ours = Streams(batch.original, batch.quantized).named()
        if arrived := workers.move(ours, owner, 0):
            streams.append(Streams.from_named(arrived))
    return streams
