"""A checkpoint's quantization settings, and which format they belong to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from awq.errors import InputError
from awq.formats import COMPRESSED, FORMATS, GEMM, TRANSFORMED
from awq.formats.auto_round import AUTO_ROUND, auto_round_format
from awq.formats.awq import AwqFormat, respelled
from awq.formats.base import Format
from awq.formats.compressed import Compressed
from awq.formats.gptq import KERNEL_LAYOUTS, GptqFormat
from awq.formats.settings import require, section, word
from awq.formats.transformed import INPUT_BITS
from awq.quant.choices import AWQ, GPTQ, PER_CHANNEL
from awq.quant.spec import Recipe, Shape, WeightSpec
from awq.support.messages import alternatives

# Older tools wrote no quant_method.
_TELLTALE_KEYS = {
    "config_groups": COMPRESSED.name,
    "desc_act": GPTQ,
    "sym": GPTQ,
    "damp_percent": GPTQ,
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
        """The spec of most of the layers that are quantized."""
        return self.recipe.default

    def with_spec(self, **changes: Any) -> "QuantConfig":
        return replace(self, recipe=replace(self.recipe, default=replace(self.spec, **changes)))

    def stored_spec(self, layer: str, shape: Shape, stored: Mapping[str, Sequence[int]]) -> WeightSpec:
        """The spec of a layer whose tensors have the `stored` shapes.

        Tools match a config's targets in different ways, and a pattern from an untrusted file can take forever to
        match. So unless the config names the layer in full, the shapes decide among its specs.
        """
        if not self.recipe.overrides or layer in self.recipe.overrides:
            return self.recipe.of(layer)

        def fits(spec: WeightSpec) -> bool:
            layout = self.format.layout(spec, shape).items() if self.format.takes(spec, shape) else ()
            return {name: part.shape for name, part in layout if part.required or name in stored} == {
                name: tuple(sizes) for name, sizes in stored.items()
            }

        fitting = [spec for spec in self._specs if fits(spec)] or [self.spec]
        if len({(spec.bits, min(spec.inputs_per_group(shape.inputs), shape.inputs)) for spec in fitting}) > 1:
            raise InputError(
                f"Its tensors fit several widths or group sizes. Remove the settings that no layer has, or in "
                f"compressed-tensors name {layer} in the targets of its config group."
            )
        return min(fitting, key=lambda spec: (spec.symmetric, spec.activation_order))  # which assumes least

    def may_change(self, shape: Shape) -> bool:
        """Whether a layer of this shape may have other groups or bits once it is unpacked than the config says."""
        return any(self.format.unpacked_spec(spec, shape) != spec for spec in self._specs)

    def describe(self) -> dict[str, str]:
        """The rows of a model card."""
        sizes = sorted({spec.group_size for spec in self._specs})
        return {
            "Format": self.format.title(self.spec),
            "Bits": alternatives(sorted({spec.bits for spec in self._specs})),
            "Group size": alternatives("per channel" if size == PER_CHANNEL else size for size in sizes),
        }

    @cached_property
    def _specs(self) -> list[WeightSpec]:
        return list(dict.fromkeys((self.spec, *self.recipe.overrides.values())))


def method_of(settings: Mapping[str, Any]) -> object:
    """The settings' `quant_method`, stated or not."""
    if (method := settings.get("quant_method")) is not None:
        return method
    return next((name for key, name in _TELLTALE_KEYS.items() if key in settings), AWQ)


def _format_of(settings: Mapping[str, Any]) -> Format:
    method = method_of(settings)
    if word(method) in (GPTQ, *KERNEL_LAYOUTS):
        return GptqFormat.stated_by(settings)
    if word(method) in (word(AUTO_ROUND), word(f"intel/{AUTO_ROUND}")):
        return auto_round_format(settings)
    require("quant_method", method, AWQ, COMPRESSED.name, GPTQ, AUTO_ROUND)
    if word(method) != AWQ:
        return Compressed.stated_by(settings)
    values = respelled(settings)
    version = values.get("version", GEMM.name)
    if "format_version" in values or word(version) in tuple(INPUT_BITS):
        return TRANSFORMED
    require("version", version, *_AWQ_VERSIONS)
    return _AWQ_VERSIONS[str(word(version))]
