"""The sink that puts the quantized blocks into a model that is loaded."""

from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from awq.formats.plain import QuantizedWeight
from awq.hf.devices import CPU
from awq.hf.install import install
from awq.hf.tree import is_within, replace, working_copy
from awq.quant.spec import Shape
from awq.quantize.assess import assess
from awq.quantize.calibration import Samples
from awq.quantize.job import Job
from awq.quantize.pipeline import Blocks, Start
from awq.quantize.report.result import Result
from awq.quantize.run.source import InMemory
from awq.support.progress import progress


class _Packed(NamedTuple):
    """A layer in the checkpoint's format, which is half the size of the plain form."""

    tensors: dict[str, Tensor]
    shape: Shape


class MemorySink:
    """The job's model changes only at the end, so a run that fails leaves it as it was."""

    def __init__(self, job: Job, samples: Samples) -> None:
        self._job, self._samples, self._config = job, samples, job.plan.config

    def start(self) -> Start:
        return Start(self._samples, 0, [])

    def write(self, start: Start, blocks: Blocks) -> Result | None:
        """There is no result if only scales were folded."""
        job, records = self._job, []
        layers: dict[str, _Packed] = {}
        parameters: dict[str, Tensor] = {}
        with progress("Quantizing", len(job.blocks()), "block") as bar:
            for block, streams in blocks:
                layers |= {name: _Packed(job.pack(weight), weight.shape) for name, weight in block.weights.items()}
                parameters |= block.parameters
                records.append(block.record)
                held_out = streams[len(start.samples.batches) :]
                del block, streams
                bar.update()

        def load_result() -> InMemory:
            return InMemory(self._change(working_copy(job.model, CPU, None), layers, parameters))

        result = None if job.options.scale_only else assess(job, start.samples, records, held_out, load_result)
        self._change(job.model, layers, parameters)
        return result

    def _change(
        self, model: PreTrainedModel, layers: dict[str, _Packed], parameters: dict[str, Tensor]
    ) -> PreTrainedModel:
        format, spec = self._config.format, self._config.spec
        homes = {name: next(model.get_submodule(name).parameters()).device for name in self._job.blocks()}

        def read(layer: str) -> QuantizedWeight:
            home = next(homes[name] for name in homes if is_within(layer, name))
            tensors, shape = layers[layer]
            return format.unpack({part: tensor.to(home) for part, tensor in tensors.items()}, spec, shape)

        for name, tensor in parameters.items():
            old = model.get_parameter(name)
            replace(model, name, nn.Parameter(tensor.to(old), old.requires_grad))
        install(model, list(layers), read, format)
        return model
