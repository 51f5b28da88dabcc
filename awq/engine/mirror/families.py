"""The families of transformers models that the engine runs, each as its differences from Llama."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama. Which layers are mixtures of experts, and of what kind, their modules show."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    windows: Literal["never", "always", "by layer type"] = "never"
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    scales_embeddings: bool = False  # by the root of the hidden size
    norms_qk: Literal["by head", "whole"] | None = None  # a token's queries and keys, before the rotation
    clips_qkv: bool = False  # after norms of the whole
    norms_outputs: bool = False  # of attention and the MLP, before they join the residual
    caps_scores: bool = False
    caps_logits: bool = False


_GEMMA: dict[str, Any] = {"norm_offset": 1.0, "scales_embeddings": True}
_GEMMA_2: dict[str, Any] = {**_GEMMA, "windows": "by layer type", "norms_outputs": True, "caps_logits": True}
FAMILIES = {
    "llama": Family(),
    "mistral": Family(windows="always"),
    "qwen2": Family(windows="by layer type"),
    "qwen3": Family(windows="by layer type", norms_qk="by head"),
    "gemma": Family(**_GEMMA),
    "gemma2": Family(**_GEMMA_2, caps_scores=True),
    "gemma3_text": Family(**_GEMMA_2, norms_qk="by head"),
    "phi3": Family(qkv=("qkv_proj",), gate_up=("gate_up_proj",), activation="activation_fn", windows="always"),
    "mixtral": Family(windows="always"),
    "qwen2_moe": Family(windows="by layer type"),
    "qwen3_moe": Family(windows="always", norms_qk="by head"),
    "olmoe": Family(norms_qk="whole", clips_qkv=True),
}
