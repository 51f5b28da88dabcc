"""What the sinks that write to disk share. They keep each block in a journal first, so that a killed run can go on."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from awq.checkpoint.workspace import Workspace
from awq.corpus import Corpus
from awq.errors import InputError
from awq.hf.ends import embedding_width
from awq.hf.text.tokenizer import load_tokenizer
from awq.hf.tree import map_tensors
from awq.ops.cpu_support import trim_heap
from awq.quantize import calibration
from awq.quantize.calibration import Samples
from awq.quantize.job import BlockRecord, FinishedBlock
from awq.quantize.outline import Outline
from awq.quantize.pipeline import Blocks, Start, quantize
from awq.quantize.report.result import Result
from awq.quantize.run.distributed import Workers
from awq.quantize.run.journal import Journal
from awq.quantize.run.stored_job import LATER_SETTINGS, StoredJob, difference
from awq.quantize.solve.streams import Streams
from awq.quantize.survey.passes import spill_bytes
from awq.support.messages import get_logger
from awq.support.progress import progress
from awq.support.version import version

logger = get_logger(__name__)


class JournalSink(ABC):
    def __init__(self, job: StoredJob, output: Workspace, corpus: Corpus | None) -> None:
        self._job, self._output, self._corpus, self._journal = job, output, corpus, Journal(output)
        self.scratch: Path | None = output.workspace

    def run(self) -> Result:
        """Quantize into this sink. The caller has claimed the output, and discards its state when all is done.

        A run that fails before it has finished a block leaves nothing.
        """
        output = self._output
        existed = output.state.exists()
        try:
            return quantize(self._job, self)
        except BaseException:
            if existed:
                raise
            if self._journal.finished():
                logger.info("The finished blocks are kept in %s. The same command goes on from them.", output.workspace)
            else:
                output.discard_state()
            raise

    def start(self) -> Start:
        """Go on with the output's unfinished run if it is this one, and otherwise begin."""
        job, journal, corpus = self._job, self._journal, self._corpus
        get_tokenizer = cache(partial(load_tokenizer, job.checkpoint))
        draw = cache(partial(job.draw_samples, get_tokenizer, corpus))

        def has_same_text(stored: Samples) -> bool:
            if corpus is not None and stored.opening is None:
                return calibration.began_with(stored, corpus, get_tokenizer, job.sample_count, job.length)
            return corpus is None or calibration.are_alike(stored, draw(False))

        settings = {**job.identity, "source of text": "the model" if corpus is None else "--calib"}
        machine = _describe_machine(job.workers)
        self._require_space(tokens=0)
        if (unfinished := _run_to_resume(self._output, journal, settings, has_same_text)) is None:
            journal.begin(settings, machine, draw(job.effort.writes))
        else:
            logger.info("Resuming after %d of %d blocks.", journal.finished(), len(job.blocks()))
            if changed := difference(unfinished["machine"], machine):
                logger.warning("The run began with %s, so its bytes may differ from an unbroken run's.", changed)
        samples, done = journal.samples(), journal.finished()
        self._require_space(sum(batch.numel() for batch in (*samples.batches, *samples.held_out)))
        return Start(samples, done, journal.streams() if done else [], journal.outline())

    def keep(self, outline: Outline) -> None:
        self._journal.keep_outline(outline)

    def write(self, start: Start, blocks: Blocks) -> Result:
        """A block is written while the next is solved."""
        with (
            progress("Quantizing", len(self._job.blocks()), "block", start.done) as bar,
            ThreadPoolExecutor(1) as writer,
        ):

            def commit(*block: Any) -> None:
                self._journal.commit(*block)
                bar.update()

            writing: Future[None] | None = None
            for block, streams in blocks:
                if writing is not None:
                    writing.result()
                streams = [Streams.from_named(map_tensors(_on_host, pair.named())) for pair in streams]
                writing = writer.submit(
                    commit, self._job.blocks().index(block.name), self._stored_form(block), block.record, streams
                )
                del block, streams
                trim_heap()
            if writing is not None:
                writing.result()
        return self._publish(start.samples, [self._journal.record(index) for index in range(len(self._job.blocks()))])

    def _require_space(self, tokens: int) -> None:
        """Room for the finished blocks, and beside them for more streams or for the output."""
        job = self._job
        streams = 2 * tokens * embedding_width(job.model) * torch.float32.itemsize
        peak = self._blocks_bytes() + streams + max(streams, self._publishing_bytes())
        peak += spill_bytes(job.model, job.plan, job.effort, tokens)
        self._output.require_space(peak - self._journal.size())

    def _blocks_bytes(self) -> int:
        """The most that the journal's weights will take."""
        return self._job.plan.largest_bytes()

    def _publishing_bytes(self) -> int:
        """The most that writing the output will take."""
        return self._job.plan.largest_bytes()

    def _held_out(self, samples: Samples) -> list[Streams]:
        return self._journal.streams()[len(samples.batches) :]

    @abstractmethod
    def _stored_form(self, block: FinishedBlock) -> dict[str, Tensor]:
        """All of the block's tensors, as the output will hold them."""

    @abstractmethod
    def _publish(self, samples: Samples, records: list[BlockRecord]) -> Result:
        """Write the output from the journal, and judge it."""


def _run_to_resume(
    output: Workspace, journal: Journal, settings: dict[str, Any], has_same_text: Callable[[Samples], bool]
) -> dict[str, Any] | None:
    """The unfinished run's record. None if there is none, or if it is another one that the user gives up."""
    if (job := journal.job()) is None:
        return None
    found = difference(LATER_SETTINGS | job["settings"], settings)
    if not found and not has_same_text(journal.samples()):
        found = "other calibration text"
    if not found:
        for index in range(journal.finished()):
            journal.record(index)  # which checks the block's file, before more work is built on it
        return job
    if not output.overwrite:
        raise InputError(
            f"An unfinished run on {output.name} has {found}. "
            f"Repeat its command to finish it, or {journal.start_again()}."
        )
    logger.warning("Starting again, since the unfinished run has %s.", found)
    return None


def _describe_machine(workers: Workers) -> dict[str, Any]:
    """What may change the last bits of a sum."""
    return {
        "awq release": version(),
        "torch release": str(torch.__version__),
        "device": torch.cuda.get_device_name(workers.device) if workers.device.type == "cuda" else "cpu",
        "number of threads": torch.get_num_threads(),
        "number of workers": workers.size,
    }


def _on_host(tensor: Tensor) -> Tensor:
    """A GPU's tensor goes to pinned memory, which torch reuses: a copy to new pages takes many times as long."""
    if tensor.is_cpu:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
