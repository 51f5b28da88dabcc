"""Quantization settings, and the spellings that scripts and checkpoints use for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from awq.errors import InputError

BITS = 4
PER_CHANNEL = -1
GROUP_SIZES = (128, 64, 32)  # in order of preference

_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size", "format": "version"}
# What each setting must be, which is also what it means when absent.
_FIXED = {"quant_method": "awq", "bits": BITS, "version": "gemm", "zero_point": True}
_FREE = ("group_size", "modules_to_not_convert")


@dataclass(frozen=True)
class QuantConfig:
    """The free settings of a 4-bit AWQ GEMM checkpoint with zero points."""

    group_size: int | None = None  # None: not chosen yet
    modules_to_not_convert: tuple[str, ...] = ()

    @classmethod
    def from_checkpoint(cls, settings: object) -> "QuantConfig":
        """Read the settings of a checkpoint, where other tools also keep keys of their own."""
        values = _respell(settings)
        for key, supported in _FIXED.items():
            value = values.get(key, supported)
            if (value.lower() if isinstance(value, str) else value) != supported:
                raise InputError(
                    f"{key} is {value!r}, and awq supports only {supported!r}: 4-bit AWQ in the GEMM format, "
                    "with zero points. Quantize the original model with those settings."
                )
        group_size = values.get("group_size")
        if group_size is not None and (type(group_size) is not int or (group_size < 1 and group_size != PER_CHANNEL)):
            raise InputError(f"The group size must be a positive whole number, or -1 per channel, not {group_size!r}.")
        skipped = values.get("modules_to_not_convert", [])
        if not isinstance(skipped, list | tuple) or not all(isinstance(name, str) for name in skipped):
            raise InputError(f"modules_to_not_convert must be a list of module names, not {skipped!r}.")
        return cls(group_size, tuple(skipped))

    @classmethod
    def from_user(cls, settings: object) -> "QuantConfig":
        """Read the settings of a run, where an unknown key is a typing mistake."""
        if unknown := [key for key in _respell(settings) if key not in (*_FIXED, *_FREE)]:
            raise InputError(
                f"quant_config has no setting {unknown[0]!r}. "
                "It takes q_group_size, modules_to_not_convert, w_bit, zero_point and version."
            )
        config = cls.from_checkpoint(settings)
        if config.group_size not in (None, PER_CHANNEL, *GROUP_SIZES):
            raise InputError(f"The group size must be 32, 64, 128, or -1 for per channel, not {config.group_size}.")
        return config

    def to_checkpoint(self) -> dict[str, Any]:
        """The `quantization_config` of config.json, as AutoAWQ, transformers and vLLM spell it."""
        skipped = list(self.modules_to_not_convert) or None
        return {**_FIXED, "group_size": self.group_size, "modules_to_not_convert": skipped}

    def inputs_per_group(self, in_features: int) -> int:
        assert self.group_size is not None
        return in_features if self.group_size == PER_CHANNEL else self.group_size


def _respell(settings: object) -> dict[str, Any]:
    """The settings under their usual names, less those that are null."""
    if not isinstance(settings, Mapping):
        raise InputError(f"Quantization settings must be a dictionary, not {settings!r}.")
    values: dict[str, Any] = {}
    for spelling, value in settings.items():
        key = _SYNONYMS.get(spelling, str(spelling))
        if value is None or (key in values and settings.get("quant_method", "awq") != "awq"):
            continue  # another method's keys mean other things, and it is refused by its name
        if str(values.setdefault(key, value)).lower() != str(value).lower():
            raise InputError(f"{key} is given twice, as {values[key]!r} and {value!r}. Remove one.")
    return values
