"""AutoRound's config, for tensors that are packed as GPTQ's or as AWQ's. awq writes it only to save such a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from awq.formats.base import Format
from awq.formats.gemm import Gemm
from awq.formats.gptq_layers import STORED_BITS, GptqLayers
from awq.formats.gptq_words import Offset, Packing
from awq.formats.settings import RULE, chosen, group_size, require, section, word
from awq.quant.choices import UNQUANTIZED
from awq.quant.packing import CODE_BITS
from awq.quant.spec import Recipe, WeightSpec

AUTO_ROUND = "auto-round"
_WITH_OFFSET = ("auto_round:auto_gptq", "auto_round:gptq")
_PLAIN, _INDEXED = "auto_round", "auto_round:gptqmodel"
_AS_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_EXTRA = "extra_config"
_KEPT = (
    *("bits", "group_size", "sym", "data_type", "autoround_version", "block_name_to_quantize", "to_quant_block_names"),
    *("static_kv_dtype", "static_kv_granularity", _EXTRA),
)


class AutoRoundGptq(GptqLayers):
    name = AUTO_ROUND

    def read_config(self, settings: Mapping[str, Any]) -> Recipe:
        return _read_recipe(settings, STORED_BITS)

    def write_config(self, recipe: Recipe) -> dict[str, Any]:
        return _write_recipe(self.stored, recipe)

    def title(self, spec: WeightSpec) -> str:
        return "AutoRound, packed as GPTQ"


@dataclass(frozen=True)
class AutoRoundAwq(Gemm):
    name = AUTO_ROUND

    stored: Mapping[str, Any] = field(compare=False, repr=False)

    def read_config(self, settings: Mapping[str, Any]) -> Recipe:
        return _read_recipe(settings, (CODE_BITS,))

    def write_config(self, recipe: Recipe) -> dict[str, Any]:
        return _write_recipe(self.stored, recipe)

    def title(self, spec: WeightSpec) -> str:
        return "AutoRound, packed as AWQ"


def auto_round_format(settings: Mapping[str, Any]) -> Format:
    # Early releases named the packing as their `backend`, where later ones keep a choice of kernel.
    is_early = "packing_format" not in settings and ":" in str(settings.get("backend"))
    key = "backend" if is_early else "packing_format"
    packing = word(chosen(settings, key, *_WITH_OFFSET, _PLAIN, _INDEXED, *_AS_AWQ))
    stored = {key: settings[key] for key in _KEPT if settings.get(key) is not None} | {"packing_format": packing}
    if packing in _AS_AWQ:
        return AutoRoundAwq(stored)
    offset = Offset.WRAPPED if packing in _WITH_OFFSET else Offset.NONE
    return AutoRoundGptq(Packing(offset), packing == _INDEXED, stored)


def _read_recipe(settings: Mapping[str, Any], widths: tuple[int, ...]) -> Recipe:
    for key in ("rotation_config", "spinquant_config", "hadamard_config"):  # each transforms a layer's inputs
        require(key, settings.get(key) or None, None)
    overrides = {}
    for name, own in section(settings.get(_EXTRA) or {}, _EXTRA).items():
        given = {key: value for key, value in section(own, f"{_EXTRA}.{name:.80}").items() if value is not None}
        if given.get("bits") not in (UNQUANTIZED, 32):
            overrides[RULE + name] = _read_spec({**settings, **given}, widths)
    return Recipe(_read_spec(settings, widths), (), overrides)


def _read_spec(settings: Mapping[str, Any], widths: tuple[int, ...]) -> WeightSpec:
    chosen(settings, "data_type", "int", "int_sym", "int_asym")
    chosen(settings, "act_bits", UNQUANTIZED, 32)
    require("bits", bits := settings.get("bits"), *widths)
    return WeightSpec(group_size(settings.get("group_size")), int(bits or 0), chosen(settings, "sym", True, False))


def _write_recipe(stored: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    own = {
        name: {"bits": spec.bits, "group_size": spec.group_size, "sym": spec.symmetric}
        for name, spec in recipe.overrides.items()
        if not name.startswith(RULE)
    }
    extra = {**(stored.get(_EXTRA) or {}), **own}
    return {"quant_method": AUTO_ROUND, **stored, **({_EXTRA: extra} if extra else {})}
