"""What AWQ's formats share: the names of their tensors, and a config whose `version` tells them apart."""

from collections.abc import Mapping
from typing import Any

from awq.errors import InputError
from awq.formats.base import Format
from awq.formats.settings import group_size, module_names, require, word
from awq.quant.packing import CODE_BITS
from awq.quant.spec import Recipe, WeightSpec

FIXED = {"quant_method": "awq", "bits": CODE_BITS, "zero_point": True}  # what each must be, and means when absent
SKIPPED = "modules_to_not_convert"
_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size", "format": "version"}


class AwqFormat(Format):
    codes, scales = "qweight", "scales"

    def read_config(self, settings: Mapping[str, Any]) -> Recipe:
        values = respelled(settings)
        require_fixed(values)
        return Recipe(WeightSpec(group_size(values.get("group_size"))), module_names(values, SKIPPED))

    def write_config(self, recipe: Recipe) -> dict[str, Any]:
        skipped = list(recipe.skipped) or None
        return {**FIXED, "version": self.name, "group_size": recipe.default.group_size, SKIPPED: skipped}


def require_fixed(values: Mapping[str, Any], **more: object) -> None:
    for key, supported in {**FIXED, **more}.items():
        require(key, values.get(key, supported), supported)


def respelled(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings under their usual names, less those that are null."""
    values: dict[str, Any] = {}
    for spelling, value in settings.items():
        key = _SYNONYMS.get(spelling, str(spelling))
        if value is not None and word(values.setdefault(key, value)) != word(value):
            raise InputError(f"{key} is given twice, as {values[key]!r:.80} and {value!r:.80}. Remove one.")
    return values
