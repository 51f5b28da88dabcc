"""How many tokens a model can attend to, under every spelling and rotary scaling."""

from typing import Any, NamedTuple

from transformers import PretrainedConfig

_LIMIT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_target_positions",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
)


class Scaling(NamedTuple):
    kind: str
    original: int | None  # the context before it was scaled, if the config says
    factor: float


def stated_context(config: PretrainedConfig) -> int | None:
    """The limit that the config names, which a rotary scaling may extend."""
    limits = (getattr(config.get_text_config(), key, None) for key in _LIMIT_KEYS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 1), None)


def context_length(config: PretrainedConfig) -> int | None:
    """The length of the model's context in tokens, or None if it sets no limit."""
    if (stated := stated_context(config)) is None:
        return None
    text, lengths = config.get_text_config(), [stated]
    for kind, original, factor in scalings(text):
        # Gemma 3 and Llama 3 state their scaled context. Recipes for the other scalings leave the original in place.
        if kind in ("linear", "dynamic", "yarn") and not text.model_type.startswith("gemma3"):
            lengths.append(int((original or stated) * factor))
        elif kind == "longrope" and original:
            lengths.append(int(original * factor))
    return max(lengths)


def scalings(config: Any) -> list[Scaling]:
    """One for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    by_layer_type = [each for each in settings.values() if isinstance(each, dict)]
    return [
        Scaling(
            each.get("rope_type") or each.get("type") or "default",
            each.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", None),
            each.get("factor") or 1.0,
        )
        for each in by_layer_type or [settings]
    ]
