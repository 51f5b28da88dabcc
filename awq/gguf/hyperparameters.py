"""A model's settings under llama.cpp's keys. Whatever llama.cpp would compute differently is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isclose, log
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from awq.gguf.families import GgufFamily, undescribed
from awq.gguf.slots import Slot, text_model

YARN_BETAS = {"beta_fast": (None, 32), "beta_slow": (None, 1), "truncate": (None, True)}


@dataclass
class Hyperparameters:
    """An int is stored as a uint32, and a float as a float32."""

    values: dict[str, int | float | str]  # by key, without the architecture in front
    constants: dict[str, Tensor] = field(default_factory=dict)  # further tensors of the file
    warnings: list[str] = field(default_factory=list)


def hyperparameters(model: PreTrainedModel, family: GgufFamily, slots: Sequence[Slot]) -> Hyperparameters:
    config, shapes = model.config.get_text_config(), {slot.role: slot.shape for slot in slots if slot.layers}
    _require(family, {key: getattr(config, key, None) for key in family.assumes}, family.assumes)
    heads, width = config.num_attention_heads, config.hidden_size
    head_size = shapes["attn_output"][1] // heads
    if family.splits_width and head_size * heads != width:
        raise undescribed(f"a {family.architecture} model with {heads} heads of {head_size} in a width of {width}")
    rotary = getattr(text_model(model), "rotary_emb", None)
    found = Hyperparameters(
        {
            "vocab_size": slots[0].shape[0],
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": width,
            "feed_forward_length": shapes["ffn_down"][1] if "ffn_down" in shapes else config.intermediate_size,
            "attention.head_count": heads,
        }
    )
    for key, setting in family.settings.items():
        if not (value := getattr(config, setting)):
            raise undescribed(f"a {family.architecture} model without {setting}")
        found.values[key] = float(value) if key.endswith("softcapping") else value
    if "ffn_down_exps" in shapes:
        found.values["expert_count"] = shapes["ffn_down_exps"][0]
    if rotary is None:
        found.values["attention.layer_norm_epsilon"] = float(config.layer_norm_epsilon)
        return found
    found.values |= {
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    _add_rope(found, config, family, rotary, head_size)
    _add_window(found, config, family)
    if family.wide_query_blocks:
        scalar = width // heads if config.num_hidden_layers == family.wide_query_blocks else head_size
        _require(family, vars(config), {"query_pre_attn_scalar": (scalar,)})
    return found


def _require(family: GgufFamily, settings: Mapping[str, Any], assumed: Mapping[str, tuple[object, ...]]) -> None:
    for key, values in assumed.items():
        if settings.get(key) not in values:
            raise undescribed(
                f"a {family.architecture} model with {key}={settings.get(key)!r:.80}, where it assumes {values[-1]!r}"
            )


def _add_window(found: Hyperparameters, config: Any, family: GgufFamily) -> None:
    window, kinds = (
        getattr(config, "sliding_window", None),
        getattr(config, "layer_types", None) or ["sliding_attention"],
    )
    slides = [bool(window) and kind == "sliding_attention" for kind in kinds]
    if period := family.window_period:
        if slides != [(index + 1) % period > 0 for index in range(config.num_hidden_layers)]:
            raise undescribed(f"a {family.architecture} model unless just one block in {period} has no sliding window")
        found.values["attention.sliding_window"] = config.sliding_window
    elif any(slides) and window < config.max_position_embeddings:
        found.warnings.append(
            f"llama.cpp ignores this model's sliding window, so past {window:,} tokens its answers will differ. "
            "Keep the context within that."
        )
    if family.architecture == "phi3":  # older releases demand the key
        found.values["attention.sliding_window"] = window or 0


def _add_rope(found: Hyperparameters, config: Any, family: GgufFamily, rotary: Any, head_size: int) -> None:
    rope, local = _rope_settings(config)
    kind, base = rope.get("rope_type", rope.get("type", "default")), float(rope["rope_theta"])
    size = head_size if family.window_period else 2 * len(rotary.inv_freq)  # Gemma's module has several sets
    # A dynamic one changes nothing within the trained context.
    _require(family, {"rope_type": kind}, {"rope_type": ("dynamic", *family.scalings, "default")})
    values = found.values
    values |= {"rope.dimension_count": size, "rope.freq_base": base}
    if local is not None:
        _require(family, local, {"rope_type": (None, "default")})
        values["rope.freq_base_swa"] = float(local["rope_theta"])
    if kind in ("linear", "yarn", "longrope"):
        values["rope.scaling.type"] = kind
    if kind in ("linear", "yarn"):
        values["rope.scaling.factor"] = factor = float(rope["factor"])
    if kind in ("yarn", "longrope"):
        trained = rope.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", 0)
        values["rope.scaling.original_context_length"] = trained or config.max_position_embeddings
        usual = 1 + 0.1 * log(factor) if kind == "yarn" else 1  # llama.cpp multiplies by this itself
        if not isclose(rotary.attention_scaling, usual):
            values["rope.scaling.attn_factor"] = rotary.attention_scaling / usual
    if kind == "yarn":
        _require(family, rope, YARN_BETAS)
    elif kind == "llama3":  # each frequency is divided by its factor
        plain = base ** -(torch.arange(0, size, 2, device="cpu").double() / size)
        found.constants["rope_freqs.weight"] = (plain / rotary.inv_freq.cpu()).float()
    elif kind == "longrope":
        for length in ("long", "short"):
            factors = torch.tensor(rope[f"{length}_factor"], dtype=torch.float32, device="cpu")
            found.constants[f"rope_factors_{length}.weight"] = factors


def _rope_settings(config: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Those of the blocks with no window, and those of the others if they differ. transformers 4 has separate keys."""
    if rope := getattr(config, "rope_parameters", None):
        return rope.get("full_attention", rope), rope.get("sliding_attention")
    local = getattr(config, "rope_local_base_freq", None)
    scaling = getattr(config, "rope_scaling", None) or {}
    return {"rope_theta": config.rope_theta, **scaling}, {"rope_theta": local} if local else None
