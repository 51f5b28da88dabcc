"""The sink that writes a checkpoint. It keeps each block in a journal first, so that a killed run can go on."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from awq.checkpoint.card import read_card
from awq.checkpoint.files import CARD
from awq.checkpoint.output import Output
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import SideFiles
from awq.checkpoint.writer import SHARD_BYTES, write_tensors
from awq.corpus import Corpus
from awq.errors import InputError
from awq.hf.devices import CPU
from awq.hf.ends import embedding_width
from awq.hf.export import save
from awq.hf.export.config_file import source_config
from awq.hf.text.tokenizer import load_tokenizer
from awq.hf.tree import is_within, map_tensors, weight_of
from awq.hf.weights import Weights
from awq.ops.cpu_support import trim_heap
from awq.quantize import calibration
from awq.quantize.assess import assess
from awq.quantize.calibration import Samples
from awq.quantize.distill import can_distill, distill
from awq.quantize.job import FinishedBlock
from awq.quantize.outline import Outline
from awq.quantize.pipeline import Blocks, Start, quantize
from awq.quantize.report.card import model_card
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


def quantize_to_folder(job: StoredJob, output: Output, corpus: Corpus | None) -> Result:
    """The caller has claimed the output, and discards its state when all is done.

    A run that fails before it has finished a block leaves nothing.
    """
    existed = output.state.exists()
    try:
        return quantize(job, FolderSink(job, output, corpus))
    except BaseException:
        if existed:
            raise
        if Journal(output).finished():
            logger.info("The finished blocks are kept in %s. The same command goes on from them.", output.workspace)
        else:
            output.discard_state()
        raise


class FolderSink:
    def __init__(self, job: StoredJob, output: Output, corpus: Corpus | None) -> None:
        self._job, self._output, self._corpus, self._journal = job, output, corpus, Journal(output)
        self.scratch: Path | None = output.workspace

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
        return self._publish(start.samples)

    @cached_property
    def _side_files(self) -> SideFiles:
        return SideFiles(self._job.checkpoint, [self._output.folder, *(self._corpus.paths if self._corpus else ())])

    @cached_property
    def _keys(self) -> list[str]:
        """The names of the model's tensors. A tied tensor is stored under its first name only."""
        return self._job.source.keys()

    def _require_space(self, tokens: int) -> None:
        """Room for the finished blocks, their copy in the checkpoint, and on the way a shard or more streams."""
        plan, carried = self._job.plan, self._job.source.carried_bytes
        size = plan.largest_bytes() - carried
        width = embedding_width(self._job.model)
        streams = 2 * tokens * width * torch.float32.itemsize
        peak = max(size + 2 * streams, 2 * size + carried + streams + min(size + carried, SHARD_BYTES))
        peak += spill_bytes(self._job.model, plan, self._job.effort, tokens)
        self._output.require_space(peak + self._side_files.size - self._journal.size())

    def _stored_form(self, block: FinishedBlock) -> dict[str, Tensor]:
        """All of the block's tensors, as the checkpoint will hold them."""
        job = self._job
        replaced = [name for name, unit in job.plan.units.items() if next(iter(unit.layers)) in block.weights]
        state = {**block.original.state_dict(prefix=f"{block.name}."), **block.parameters}
        tensors = {
            key: state[key]
            for key in self._keys
            if key in state and (key.endswith(".bias") or not any(is_within(key, name) for name in replaced))
        }
        for layer, weight in block.weights.items():
            tensors |= {f"{layer}.{part}": tensor for part, tensor in job.pack(weight).items()}
        return job.source.names.to_disk(tensors)

    def _publish(self, samples: Samples) -> Result:
        job, model, journal = self._job, self._job.model, self._journal
        records = [journal.record(index) for index in range(len(job.blocks()))]
        planned, quantized = job.plan.inputs(), [*job.ends, *(name for each in records for name in each.errors)]
        contents = save.Contents(
            source_config(job.checkpoint, model.dtype),
            job.plan.config,
            {name: planned.get(name) or weight_of(model, name).shape[1] for name in quantized},
            self._all_tensors(),
            any(record.past_float16 for record in records),
        )
        with self._output.staged() as folder:
            weight_bytes = save.write_checkpoint(folder, model, job.source.names, contents, self._side_files)
            save.write_settings(folder, model, job.checkpoint, None)
            held_out: list[Streams] | None = journal.streams()[len(samples.batches) :]
            if can_distill(job, samples.batches) and self._distill(folder, samples):
                held_out = None
            result = assess(job, samples, records, held_out, lambda: Weights(Checkpoint(folder), model))
            result = replace(result, quantized_bytes=weight_bytes)
            save.write_card(folder, model_card(result, read_card(folder / CARD)))
        return result

    def _distill(self, folder: Path, samples: Samples) -> bool:
        """Write the weights in the folder again, with the same sizes, if distilling finds better ones. Says whether."""
        job, written = self._job, Checkpoint(folder)
        targets = [pair.original for pair in self._journal.streams()[: len(samples.batches)]]
        if better := job.source.names.to_disk(distill(job, Weights(written, job.model), samples.batches, targets)):
            for path in written.weight_files():
                path.unlink()
            write_tensors(folder, ((key, better.get(key, tensor)) for key, tensor in self._all_tensors()))
        return bool(better)

    def _all_tensors(self) -> Iterator[tuple[str, Tensor]]:
        blocks, weights, ends = self._job.blocks(), self._job.source, self._job.ends
        state = weights.load("", CPU, without=blocks).state_dict()
        outside = [key for key in self._keys if not any(is_within(key, block) for block in blocks)]
        tensors = {key: state[key] for key in outside if key.removesuffix(".weight") not in ends}
        tensors |= {f"{name}.{part}": tensor for name, parts in ends.items() for part, tensor in parts.items()}
        yield from weights.names.to_disk(tensors).items()
        del state, tensors
        for index in range(len(blocks)):
            yield from self._journal.block(index).items()
        yield from ((key, stored.read()) for key, stored in weights.carried.items())


def _run_to_resume(
    output: Output, journal: Journal, settings: dict[str, Any], has_same_text: Callable[[Samples], bool]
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
