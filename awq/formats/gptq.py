"""GPTQ's config, as AutoGPTQ, GPTQModel and transformers write it."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from awq.errors import InputError
from awq.formats.gptq_layers import STORED_BITS, GptqLayers
from awq.formats.gptq_words import Offset, Packing
from awq.formats.settings import RULE, chosen, group_size, require, section, word
from awq.quant.choices import GPTQ
from awq.quant.spec import Recipe, WeightSpec
from awq.support.messages import alternatives
from awq.support.version import version

V1, V2, PLANAR = "gptq", "gptq_v2", "gptq_p"  # the values of checkpoint_format
KERNEL_LAYOUTS = ("marlin", "bitblas")
SERVED_BITS = (4, 8)  # vLLM 0.36 takes these, if symmetric and without activation order
PLANAR_BITS = (5, 6)  # GPTQModel takes these only in planes
NOT_SERVED = f"vLLM loads GPTQ only if it is symmetric, with {alternatives(SERVED_BITS)} bits and no activation order."
OWN_PRODUCER = "awq"

_FORMAT_KEYS = ("checkpoint_format", "format")
_SKIPPING = "-:"  # starts a pattern of layers that are not quantized
_KEPT = (
    *("bits", "group_size", "sym", "desc_act", "static_groups", "true_sequential", "damp_percent", "dynamic", "meta"),
    *("modules_in_block_to_quantize", "block_name_to_quantize", "autoround_version", "provider"),
)
# vLLM matches the patterns against the names of the layers that it joins.
_JOINED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}


class GptqFormat(GptqLayers):
    name = GPTQ

    @classmethod
    def stated_by(cls, settings: Mapping[str, Any]) -> "GptqFormat":
        """The variant that a checkpoint has."""
        names = [settings[key] for key in _FORMAT_KEYS if settings.get(key) is not None] or [V1]
        packed = [*names, settings.get("quant_method"), *(["marlin"] if settings.get("is_marlin_format") else [])]
        if layout := next((word(name) for name in packed if word(name) in KERNEL_LAYOUTS), None):
            raise InputError(
                f"Its GPTQ weights were repacked for the {layout} kernels, whose layout awq doesn't read. "
                "Give the GPTQ checkpoint that it was made from, or quantize the original model with `awq quantize`."
            )
        require(_FORMAT_KEYS[0], names[0], V1, V2, PLANAR)
        if word(names[0]) != word(names[-1]):
            raise InputError(
                f"checkpoint_format is {names[0]!r} and format is {names[-1]!r:.80}. Remove the wrong one."
            )
        offset = _first_offset(producers(settings)) if word(names[0]) == V1 else Offset.NONE
        kept = {key: settings[key] for key in _KEPT if settings.get(key) is not None}
        return cls(Packing(offset, word(names[0]) == PLANAR), stored=kept)

    @classmethod
    def holding(cls, specs: Collection[WeightSpec]) -> "GptqFormat":
        """The variant to write: the most widely read of those that hold any weight with these specs."""
        if any(spec.bits in PLANAR_BITS for spec in specs):
            return cls(Packing(is_planar=True))
        return cls(Packing(Offset.WRAPPED if all(spec.symmetric for spec in specs) else Offset.NONE))

    def read_config(self, settings: Mapping[str, Any]) -> Recipe:
        for key in ("rotation", "activation", "adapter"):  # each changes what a layer computes
            require(key, settings.get(key) or None, None)
        rules = section(settings.get("dynamic") or {}, "dynamic")
        overrides = {
            RULE + pattern.removeprefix(RULE): _read_spec({**settings, **section(rule, f"The rule {pattern!r:.80}")})
            for pattern, rule in rules.items()
            if not pattern.startswith(_SKIPPING) and rule is not False
        }
        return Recipe(_read_spec(settings), (), overrides)

    def write_config(self, recipe: Recipe) -> dict[str, Any]:
        rules: dict[str, Any] = {} if self.stored else {_SKIPPING + _pattern(name): {} for name in recipe.skipped}
        rules |= dict(_own_rules(recipe))
        # The first rule that matches a layer decides.
        rules |= {key: rule for key, rule in (self.stored.get("dynamic") or {}).items() if key not in rules}
        return {
            "quant_method": self.name,
            **dict.fromkeys(_FORMAT_KEYS, self._label),
            **_write_spec(recipe.default),
            **(self.stored or {"meta": {"quantizer": [f"{OWN_PRODUCER}:{version()}"]}}),
            **({"dynamic": rules} if rules else {}),
        }

    def title(self, spec: WeightSpec) -> str:
        title = {V1: "GPTQ", V2: "GPTQ v2", PLANAR: "GPTQ in planes"}[self._label]
        return f"{title}, symmetric" if spec.symmetric else title

    @property
    def _label(self) -> str:
        return PLANAR if self.packing.is_planar else V2 if self.packing.offset is Offset.NONE else V1


def is_served(spec: WeightSpec) -> bool:
    return spec.symmetric and spec.bits in SERVED_BITS and not spec.activation_order


def producers(settings: Mapping[str, Any]) -> dict[str, str]:
    """The releases of the tools that wrote a checkpoint, as far as it says."""
    stated = meta.get("quantizer") if isinstance(meta := settings.get("meta"), Mapping) else None
    parts = (
        each.partition(":") for each in (stated if isinstance(stated, list) else [stated]) if isinstance(each, str)
    )
    return {tool.lower(): release for tool, _, release in parts}


def _first_offset(tools: Mapping[str, str]) -> Offset:
    if (release := tools.get("gptqmodel")) is None:
        return Offset.WRAPPED
    return Offset.SKEWED if re.match(r"[0-6]\.", release) else Offset.BORROWED


def _read_spec(settings: Mapping[str, Any]) -> WeightSpec:
    chosen(settings, "pack_dtype", "int32")
    require("bits", bits := settings.get("bits"), *STORED_BITS)
    is_sorted, is_static = (chosen(settings, key, False, True) for key in ("desc_act", "static_groups"))
    return WeightSpec(
        group_size(settings.get("group_size")),
        int(bits or 0),
        symmetric=chosen(settings, "sym", True, False),
        activation_order=is_sorted and not is_static,  # static groups change only the order of rounding
    )


def _write_spec(spec: WeightSpec) -> dict[str, Any]:
    return {"bits": spec.bits, "group_size": spec.group_size, "sym": spec.symmetric, "desc_act": spec.activation_order}


def _own_rules(recipe: Recipe) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, spec in recipe.overrides.items():
        parent, dot, last = name.rpartition(".")
        joined = [parent + dot + _JOINED[last]] if last in _JOINED and ".experts." not in name else []
        for spelling in () if name.startswith(RULE) else (name, *joined):
            yield RULE + _pattern(spelling), _write_spec(spec)


def _pattern(name: str) -> str:
    """vLLM asks about a module of experts, and GPTQModel about each layer in it."""
    return rf"^{re.escape(name)}(\..*)?$" if name.endswith(".experts") else f"^{re.escape(name)}$"
