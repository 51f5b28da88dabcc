"""What a run did and how well, for the log, the model card and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from awq.checkpoint.origin import hub_id_of, public_name
from awq.hf.tasks import Task
from awq.quant.blocks import BlockSpec
from awq.quant.choices import W4A16
from awq.quant.metrics import Evaluation
from awq.quant.packing import CODE_BITS
from awq.quant.spec import WeightSpec
from awq.quantize.calibration import Samples
from awq.quantize.report.agreement import Agreement
from awq.support.sizes import size


@dataclass(frozen=True)
class LayerError:
    """The norm of the error that rounding adds to a layer's outputs on the calibration text, over their norm."""

    name: str
    error: float
    baseline: float | None = None  # the same for round-to-nearest


@dataclass(frozen=True)
class Result:
    model: str  # as the user gave it: show `name`
    settings: Mapping[str, str]
    samples: Samples
    evaluation: Evaluation | Agreement
    layers: Sequence[LayerError]
    skipped: Mapping[str, str]  # the reason for each layer
    thin_experts: Mapping[str, int]  # the calibration tokens that reached each
    source_bytes: int  # of the files of weights, as is the next
    quantized_bytes: int = 0  # known once they are written
    scheme: str = W4A16
    past_float16: Sequence[str] = ()  # layers whose activations would overflow it
    specs: Mapping[str, WeightSpec] = field(default_factory=dict)  # of `layers`, and of the quantized ends
    budget: int | None = None  # bytes
    mix: str | None = None  # of a GGUF file's types
    task: Task = Task.GENERATION

    @property
    def bits(self) -> int | None:
        """Those of all the blocks' layers, unless a budget or a mix chose each one's."""
        found = (self.specs[layer.name].bits for layer in self.layers if layer.name in self.specs)
        return None if self.budget or self.mix else next(found, CODE_BITS)

    @property
    def is_gguf(self) -> bool:
        return any(isinstance(spec, BlockSpec) for spec in self.specs.values())

    @property
    def title(self) -> str:
        return f"{self.name} in {self.mix or (f'{self.bits} bits' if self.bits else size(self.quantized_bytes))}"

    @property
    def hub_id(self) -> str | None:
        return hub_id_of(self.model)

    @property
    def name(self) -> str:
        return public_name(self.model)

    def judged(self, token: str = "token") -> str:
        """How much the verdict rests on."""
        found = self.evaluation
        return counted(found.texts, "passage") if isinstance(found, Agreement) else counted(found.tokens, token)

    def facts(self) -> dict[str, str]:
        """The settings, and what else a reader needs to repeat or weigh the run."""
        samples = self.samples
        rows, tokens = sum(map(len, samples.batches)), sum(batch.numel() for batch in samples.batches)
        return {
            **self.settings,
            "Calibration": f"{tokens:,} tokens in {counted(rows, 'sample')}, from {samples.origin}",
            "Held out": f"{self.judged('predicted token')} of {samples.held_out_origin}",
            "Weights": f"{size(self.quantized_bytes)}, from {size(self.source_bytes)}",
        }


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def grouped(values: Mapping[str, str]) -> dict[tuple[str, str], list[str]]:
    """Layers that differ only in their numbers and have the same value, under their pattern and that value."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, value in values.items():
        groups.setdefault((pattern(name), value), []).append(name)
    return groups


def pattern(name: str) -> str:
    """`layers.*.mlp` for `layers.3.mlp`."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))
