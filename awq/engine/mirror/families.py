"""The families of transformers models that the engine runs, each as its differences from Llama."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple


class Norms(NamedTuple):
    """The names of a block's norms after its first. Those of outputs come before the sum with the residual."""

    attention_output: str | None = None
    mlp_input: str = "post_attention_layernorm"
    mlp_output: str | None = None


_LLAMA_NORMS = Norms()


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama. Which layers are mixtures of experts, and of what kind, their modules show."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    router: str = "gate"
    windows: Literal["never", "always", "by layer type"] = "never"
    norms: Norms = _LLAMA_NORMS
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    scales_embeddings: bool = False  # by the root of the hidden size
    norms_qk: Literal["by head", "whole"] | None = None  # a token's queries and keys, before the rotation
    clips_qkv: bool = False  # after norms of the whole
    has_multipliers: bool = False  # of the embeddings, of what joins the residual, and of the logits
    interleaves_rotary: bool = False  # a channel turns with its neighbour
    skips_rotary: bool = False  # in the layers whose attention says so
    repeats_angles: bool = True  # its rotary module gives each pair's angle twice
    position_axes: int = 1  # an image's tokens have a time, a row and a column, which in a text are all the same
    scales_late_queries: bool = False  # past the original context, by the logarithm of their position
    has_sinks: bool = False  # a score for each head that takes a share of the softmax
    caps_scores: bool = False
    caps_logits: bool = False
    borrows_from: tuple[str, ...] = ()  # the families whose classes transformers builds it from, beside its own


_GEMMA: dict[str, Any] = {"norm_offset": 1.0, "scales_embeddings": True}
_GEMMA_2_NORMS = Norms("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
_GEMMA_2: dict[str, Any] = {**_GEMMA, "windows": "by layer type", "norms": _GEMMA_2_NORMS, "caps_logits": True}
_GLM: dict[str, Any] = {"gate_up": ("gate_up_proj",), "activation": "activation_fn", "interleaves_rotary": True}
FAMILIES = {
    "llama": Family(),
    "mistral": Family(windows="always"),
    "ministral3": Family(windows="always", scales_late_queries=True),
    "qwen2": Family(windows="by layer type"),
    "qwen3": Family(windows="by layer type", norms_qk="by head"),
    "gemma": Family(**_GEMMA),
    "gemma2": Family(**_GEMMA_2, caps_scores=True),
    "gemma3_text": Family(**_GEMMA_2, norms_qk="by head"),
    "phi3": Family(qkv=("qkv_proj",), gate_up=("gate_up_proj",), activation="activation_fn", windows="always"),
    "smollm3": Family(windows="by layer type", skips_rotary=True),
    "granite": Family(has_multipliers=True),
    "glm": Family(**_GLM),
    "glm4": Family(**_GLM, norms=Norms(attention_output="post_self_attn_layernorm", mlp_output="post_mlp_layernorm")),
    "mixtral": Family(windows="always"),
    "qwen2_moe": Family(windows="by layer type"),
    "qwen3_moe": Family(windows="always", norms_qk="by head"),
    "olmoe": Family(norms_qk="whole", clips_qkv=True),
    "gpt_oss": Family(windows="by layer type", router="router", repeats_angles=False, has_sinks=True),
}

_QWEN_2_VL = Family(windows="by layer type", position_axes=3, borrows_from=("qwen2",))
_QWEN_3_VL = Family(norms_qk="by head", position_axes=3)
# Models that also see images, and the families of the language models that each may hold.
VISION_FAMILIES = {
    "gemma3": {"gemma3_text": replace(FAMILIES["gemma3_text"], caps_logits=False)},
    "mistral3": {name: FAMILIES[name] for name in ("mistral", "ministral3")},
    "qwen2_vl": {"qwen2_vl_text": _QWEN_2_VL},
    "qwen2_5_vl": {"qwen2_5_vl_text": _QWEN_2_VL},
    "qwen3_vl": {"qwen3_vl_text": _QWEN_3_VL},
    "qwen3_vl_moe": {"qwen3_vl_moe_text": _QWEN_3_VL},
}
