"""A checkpoint's quantization settings, and which format they belong to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from awq.formats import COMPRESSED, FORMATS, GEMM, TRANSFORMED
from awq.formats.awq import AwqFormat, respelled
from awq.formats.base import Format
from awq.formats.settings import require, section, word
from awq.formats.transformed import INPUT_BITS
from awq.quant.choices import PER_CHANNEL
from awq.quant.spec import Recipe, WeightSpec

# Older tools wrote no quant_method.
_TELLTALE_KEYS = {
    "config_groups": COMPRESSED.name,
    "desc_act": "gptq",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
}
_AWQ_VERSIONS = {format.name: format for format in FORMATS if isinstance(format, AwqFormat)}


@dataclass(frozen=True)
class QuantConfig:
    """The `quantization_config` of a checkpoint."""

    format: Format
    recipe: Recipe

    @classmethod
    def from_checkpoint(cls, settings: object) -> "QuantConfig":
        settings = section(settings, "Quantization settings")
        format = _format_of(settings)
        return cls(format, format.read_config(settings))

    def to_checkpoint(self) -> dict[str, Any]:
        return self.format.write_config(self.recipe)

    @property
    def spec(self) -> WeightSpec:
        """The spec of the layers that are quantized."""
        return self.recipe.default

    def with_spec(self, **changes: Any) -> "QuantConfig":
        return replace(self, recipe=replace(self.recipe, default=replace(self.spec, **changes)))

    def describe(self) -> dict[str, str]:
        """The rows of a model card."""
        size = self.spec.group_size
        return {
            "Format": self.format.title(self.spec),
            "Group size": "per channel" if size == PER_CHANNEL else str(size),
        }


def _format_of(settings: Mapping[str, Any]) -> Format:
    method = settings.get("quant_method")
    if method is None:
        method = next((name for key, name in _TELLTALE_KEYS.items() if key in settings), "awq")
    require("quant_method", method, "awq", COMPRESSED.name)
    if word(method) != "awq":
        return COMPRESSED
    values = respelled(settings)
    version = values.get("version", GEMM.name)
    if "format_version" in values or word(version) in tuple(INPUT_BITS):
        return TRANSFORMED
    require("version", version, *_AWQ_VERSIONS)
    return _AWQ_VERSIONS[str(word(version))]
