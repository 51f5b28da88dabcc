"""The sink that writes a checkpoint's folder."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from awq.checkpoint.card import read_card
from awq.checkpoint.files import CARD
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import SideFiles
from awq.checkpoint.writer import SHARD_BYTES, write_tensors
from awq.hf.devices import CPU
from awq.hf.export import save
from awq.hf.export.config_file import source_config
from awq.hf.normed_experts import outlasts_quantizing
from awq.hf.tree import is_within, weight_of
from awq.hf.weights import Weights
from awq.quantize.assess import assess, quantized_layers
from awq.quantize.calibration import Samples
from awq.quantize.distill import can_distill, distill
from awq.quantize.job import BlockRecord, FinishedBlock
from awq.quantize.report.card import model_card
from awq.quantize.report.result import Result
from awq.quantize.run.journal_sink import JournalSink
from awq.quantize.solve.streams import Streams


class FolderSink(JournalSink):
    @cached_property
    def _side_files(self) -> SideFiles:
        return SideFiles(self._job.checkpoint, [self._output.path, *(self._corpus.paths if self._corpus else ())])

    @cached_property
    def _keys(self) -> list[str]:
        """The names of the model's tensors. A tied tensor is stored under its first name only."""
        return self._job.source.keys()

    def _blocks_bytes(self) -> int:
        return self._job.plan.largest_bytes() - self._job.source.carried_bytes

    def _publishing_bytes(self) -> int:
        size = self._job.plan.largest_bytes()
        return size + min(size, SHARD_BYTES) + self._side_files.size  # a shard is spooled before it is written

    def _stored_form(self, block: FinishedBlock) -> dict[str, Tensor]:
        job, names = self._job, self._job.source.names
        replaced = [name for name, unit in job.plan.units.items() if next(iter(unit.layers)) in block.weights]
        state = {**block.original.state_dict(prefix=f"{block.name}."), **block.parameters}
        tensors = {
            key: state[key]
            for key in self._keys
            if key in state and (outlasts_quantizing(key) or not any(is_within(key, name) for name in replaced))
        }
        for name in replaced:
            for key in (f"{name}.{bias}" for bias in names.fused[name].biases) if name in names.fused else ():
                tensors |= names.unstacked(key, state[key])
        for layer, weight in block.weights.items():
            tensors |= {f"{layer}.{part}": tensor for part, tensor in job.pack(weight).items()}
        return names.to_disk(tensors)

    def _publish(self, samples: Samples, records: list[BlockRecord]) -> Result:
        job, model = self._job, self._job.model
        planned, quantized = job.plan.inputs(), quantized_layers(job, records)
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
            held_out: list[Streams] | None = self._held_out(samples)
            if not samples.extras and can_distill(job, samples.batches) and self._distill(folder, samples):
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
