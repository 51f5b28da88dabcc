"""What a run did and how well, for the log, the model card and the report."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from awq.quant.choices import W4A16
from awq.quant.metrics import Evaluation
from awq.quant.packing import CODE_BITS
from awq.quant.spec import WeightSpec
from awq.quantize.calibration import Samples
from awq.support.sizes import size

HUB_MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
HUB_CACHE_FOLDER = re.compile(r"models--([\w.-]+)/snapshots/[0-9a-f]+$", re.ASCII)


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
    evaluation: Evaluation
    layers: Sequence[LayerError]
    skipped: Mapping[str, str]  # the reason for each layer
    thin_experts: Mapping[str, int]  # the calibration tokens that reached each
    source_bytes: int  # of the files of weights, as is the next
    quantized_bytes: int = 0  # known once they are written
    scheme: str = W4A16
    past_float16: Sequence[str] = ()  # layers whose activations would overflow it
    specs: Mapping[str, WeightSpec] = field(default_factory=dict)  # of `layers`, and of the quantized ends
    budget: int | None = None  # bytes

    @property
    def bits(self) -> int | None:
        """Those of all the blocks' layers, unless a budget chose each one's."""
        found = (self.specs[layer.name].bits for layer in self.layers if layer.name in self.specs)
        return None if self.budget else next(found, CODE_BITS)

    @property
    def title(self) -> str:
        return f"{self.name} in {f'{self.bits} bits' if self.bits else size(self.quantized_bytes)}"

    @property
    def hub_id(self) -> str | None:
        """The source's id, if it came from the hub, by name or through the hub's cache."""
        if cached := HUB_CACHE_FOLDER.search(Path(self.model).as_posix()):
            return cached[1].replace("--", "/")
        return self.model if HUB_MODEL_ID.fullmatch(self.model) and not Path(self.model).exists() else None

    @property
    def name(self) -> str:
        """The source's name, fit to publish: a folder gives only its last part."""
        name = self.hub_id or Path(os.path.abspath(Path(self.model).expanduser())).name  # noqa: PTH100 (keep links)
        return "".join(filter(str.isprintable, name)) or "model"

    def facts(self) -> dict[str, str]:
        """The settings, and what else a reader needs to repeat or weigh the run."""
        samples = self.samples
        rows, tokens = sum(map(len, samples.batches)), sum(batch.numel() for batch in samples.batches)
        return {
            **self.settings,
            "Calibration": f"{tokens:,} tokens in {counted(rows, 'sample')}, from {samples.origin}",
            "Held out": f"{self.evaluation.tokens:,} predicted tokens of {samples.held_out_origin}",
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
