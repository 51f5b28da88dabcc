"""The sink that puts the quantized blocks into a model that is loaded."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from awq.formats.plain import QuantizedWeight
from awq.hf.devices import CPU
from awq.hf.ends import find_ends
from awq.hf.install import install, install_ends
from awq.hf.tree import is_within, replace, working_copy
from awq.quant.spec import Shape, WeightSpec
from awq.quantize.assess import assess
from awq.quantize.calibration import Samples
from awq.quantize.distill import can_distill, distill
from awq.quantize.job import Job
from awq.quantize.outline import Outline
from awq.quantize.pipeline import Blocks, Start
from awq.quantize.report.result import Result
from awq.quantize.run.source import InMemory
from awq.quantize.solve.streams import Streams
from awq.support.progress import progress


class _Packed(NamedTuple):
    """A layer in the checkpoint's format, which is half the size of the plain form."""

    tensors: dict[str, Tensor]
    spec: WeightSpec
    shape: Shape


class MemorySink:
    """The job's model changes only at the end, so a run that fails leaves it as it was."""

    def __init__(self, job: Job, samples: Samples) -> None:
        self._job, self._samples = job, samples
        self.scratch: Path | None = None

    def start(self) -> Start:
        return Start(self._samples, 0, [])

    def keep(self, outline: Outline) -> None:
        """The job has all of it."""

    def write(self, start: Start, blocks: Blocks) -> Result | None:
        """There is no result if only scales were folded."""
        job, records = self._job, []
        layers: dict[str, _Packed] = {}
        parameters: dict[str, Tensor] = {}
        with progress("Quantizing", len(job.blocks()), "block") as bar:
            for block, streams in blocks:
                layers |= {
                    name: _Packed(job.pack(weight), weight.spec, weight.shape) for name, weight in block.weights.items()
                }
                parameters |= block.parameters
                records.append(block.record)
                last = streams if block.name == job.blocks()[-1] else []
                del block, streams
                bar.update()

        def load_result() -> InMemory:
            return InMemory(self._change(working_copy(job.model, CPU, None), layers, parameters))

        input_ids = start.samples.batches
        held_out: list[Streams] | None = last[len(input_ids) :]
        if not start.samples.extras and can_distill(job, input_ids):
            targets = [pair.original for pair in last[: len(input_ids)]]
            for key, tensor in distill(job, load_result(), input_ids, targets).items():
                layer, _, part = key.rpartition(".")
                if layer in layers:
                    layers[layer].tensors[part] = tensor
                else:
                    parameters[key] = tensor
                held_out = None
        result = None if job.options.scale_only else assess(job, start.samples, records, held_out, load_result)
        self._change(job.model, layers, parameters)
        return result

    def _change(
        self, model: PreTrainedModel, layers: dict[str, _Packed], parameters: dict[str, Tensor]
    ) -> PreTrainedModel:
        job, format, ends = self._job, self._job.plan.config.format, find_ends(model)
        homes = {name: next(model.get_submodule(name).parameters()).device for name in (*job.blocks(), *job.ends)}

        def read(layer: str) -> QuantizedWeight:
            home = next(homes[name] for name in homes if is_within(layer, name))
            if layer in job.ends:
                return job.quantized_end(layer, home)
            tensors, spec, shape = layers[layer]
            return format.unpack({part: tensor.to(home) for part, tensor in tensors.items()}, spec, shape)

        for name, tensor in parameters.items():
            old = model.get_parameter(name)
            replace(model, name, nn.Parameter(tensor.to(old), old.requires_grad))
        install(model, [*layers, *job.ends], read, format)
        install_ends(model, ends, job.ends, job.plan.ends.are_tied)
        return model
