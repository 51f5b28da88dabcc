"""The one way that a model is quantized: block by block, into a sink. It holds the weights of one block at a time."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

from awq.quantize.calibration import Samples, pack_samples, unpack_samples
from awq.quantize.job import FinishedBlock, Job
from awq.quantize.solve.streams import CalibrationBatch, Streams
from awq.support.messages import get_logger

logger = get_logger(__name__)

Outcome_co = TypeVar("Outcome_co", covariant=True)
# Each block, with every batch's streams after it. A sink lets go of both before it asks for the next.
Blocks = Iterator[tuple[FinishedBlock, list[Streams]]]


class Start(NamedTuple):
    """Where a run begins, or goes on."""

    samples: Samples
    done: int  # the number of blocks that the sink has already
    streams: list[Streams]  # as they left the last of those; the pipeline empties the list


class Sink(Protocol[Outcome_co]):
    """Where quantized blocks go. Only the first worker has one."""

    def start(self) -> Start: ...

    def write(self, start: Start, blocks: Blocks) -> Outcome_co:
        """Take the remaining blocks, each of which is solved when it is asked for."""


def quantize(job: Job, sink: Sink[Outcome_co]) -> Outcome_co:
    """Run the job, alone or as the first of several workers."""
    workers = job.workers
    with workers.together():
        start = sink.start()
    tensors, facts = pack_samples(start.samples)
    workers.gather([start.done, facts])
    for rank in range(1, workers.size):
        workers.move(tensors, 0, rank)
    return sink.write(start, _solve(job, start, _batches(job, start)))


def assist(job: Job) -> None:
    """Take part in `quantize`, as any worker but the first."""
    workers = job.workers
    with workers.together():
        job.blocks()
    done, facts = workers.gather(None)[0]
    start = Start(unpack_samples(workers.move(None, 0, workers.rank) or {}, facts), done, [])
    deque(_solve(job, start, _batches(job, start)), maxlen=0)


def _batches(job: Job, start: Start) -> list[CalibrationBatch]:
    """This worker's batches, as they enter the first block that remains."""
    workers, spec, batches = job.workers, job.plan.config.spec, job.embed(start.samples)
    kind = f"the scheme {spec.scheme}" if spec.input_bits else f"group size {spec.group_size}"
    where = str(job.device) if workers.size == 1 else f"{workers.size} workers"
    tokens = sum(batch.numel() for batch in start.samples.batches)
    logger.info("Quantizing on %s with %s and %d calibration tokens.", where, kind, tokens)
    for number in range(start.samples.batch_count if start.done else 0):
        stored = start.streams.pop(0).named() if workers.is_first else None
        if ours := workers.move(stored, 0, number % workers.size):
            batch = batches[number // workers.size]
            batch.original, batch.quantized = Streams.from_named(ours)
    return batches


def _solve(job: Job, start: Start, batches: list[CalibrationBatch]) -> Blocks:
    for index in range(start.done, len(job.blocks())):
        yield job.solve(index, batches), _collect_streams(job, start.samples, batches)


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
