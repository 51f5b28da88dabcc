"""The sink that writes a GGUF file, and its card beside it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from awq.checkpoint.card import read_card
from awq.checkpoint.files import CARD
from awq.gguf.description import Description, check_weights
from awq.gguf.output import STAGED_CARD, STAGED_FILE
from awq.gguf.reader import GgufWeights
from awq.gguf.writer import write_gguf
from awq.quantize.assess import assess, quantized_layers
from awq.quantize.calibration import Samples
from awq.quantize.job import BLOCKS, BlockRecord, FinishedBlock
from awq.quantize.pipeline import Start
from awq.quantize.report.card import model_card
from awq.quantize.report.result import Result
from awq.quantize.run.journal_sink import JournalSink


class GgufSink(JournalSink):
    """Its journal holds a block's tensors as the file will, under the file's names."""

    def start(self) -> Start:
        check_weights(self._description, self._job.model, self._job.source)
        return super().start()

    @cached_property
    def _description(self) -> Description:
        assert isinstance(self._job.plan.target, Description)
        return self._job.plan.target

    def _stored_form(self, block: FinishedBlock) -> dict[str, Tensor]:
        job = self._job
        state = {**block.original.state_dict(prefix=f"{block.name}."), **block.parameters}
        packed = {layer: job.pack(weight)[BLOCKS] for layer, weight in block.weights.items()}
        index = job.blocks().index(block.name)
        return {
            slot.name: slot.arrange(packed, packed.__getitem__, state.__getitem__)
            for slot in self._description.slots
            if slot.block == index
        }

    def _publish(self, samples: Samples, records: list[BlockRecord]) -> Result:
        job = self._job
        specs = {name: job.plan.recipe.of(name) for name in quantized_layers(job, records)}
        with self._output.staged() as folder:
            path = folder / STAGED_FILE
            size = write_gguf(path, self._description, job.options.mix, specs, self._all_tensors())
            held_out = self._held_out(samples)
            result = assess(job, samples, records, held_out, lambda: GgufWeights(path, job.model, job.source.load))
            result = replace(result, quantized_bytes=size)
            card = model_card(result, read_card(job.checkpoint.folder / CARD))
            (folder / STAGED_CARD).write_bytes(card.encode(errors="replace"))
        return result

    def _all_tensors(self) -> Iterator[Tensor]:
        """In the order of the slots."""
        job, index = self._job, None
        block: Mapping[str, Tensor] = {}
        for slot in self._description.slots:
            if slot.block is None:
                yield slot.arrange(job.ends, lambda name: job.ends[name][BLOCKS], job.source.read)
                continue
            if slot.block != index:
                block = self._journal.block(index := slot.block)
            yield block[slot.name]
