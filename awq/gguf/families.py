"""The model families that llama.cpp runs, each as it differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from transformers import PretrainedConfig

from awq.errors import InputError

# From the name of a module within a block to its role, which is llama.cpp's name for it.
_ATTENTION = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
}
_MLP = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
_ROUTER = {"mlp.gate": "ffn_gate_inp", "block_sparse_moe.gate": "ffn_gate_inp"}  # the second in transformers 4
_SHARED_EXPERT = {
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{kind}_proj": f"ffn_{kind}_shexp" for kind in ("gate", "up", "down")},
}
_QK_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
# The same beside the blocks.
TRUNK = {
    "embed_tokens": "token_embd",
    "wte": "token_embd",
    "wpe": "position_embd",
    "norm": "output_norm",
    "ln_f": "output_norm",
}

_SILU = {"hidden_act": ("silu", "swish")}
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")
_QKV = ("attn_q", "attn_k", "attn_v")
_ROUTED = {"expert_used_count": "num_experts_per_tok", "expert_feed_forward_length": "moe_intermediate_size"}


@dataclass(frozen=True)
class GgufFamily:
    architecture: str  # llama.cpp's name
    roles: Mapping[str, str]
    biases: tuple[str, ...] = ()  # the roles whose bias llama.cpp reads
    assumes: Mapping[str, tuple[object, ...]] = field(default_factory=_SILU.copy)  # of the config's settings
    settings: Mapping[str, str] = field(default_factory=dict)  # further keys of the file, with the config's for each
    scalings: tuple[str, ...] = ("linear", "yarn")  # of the rotary embedding
    interleaves: bool = False  # llama.cpp rotates neighbours, where transformers rotates the two halves of a head
    splits_width: bool = False  # llama.cpp takes the heads to be as wide as the model, together
    ties: bool | None = None  # whether the head must be the embedding, if llama.cpp has no choice
    norm_offset: float = 0.0  # a norm multiplies by this plus its weight, and llama.cpp's by its weight alone
    window_period: int | None = None  # all but the last of each so many blocks have a sliding window
    wide_query_blocks: int | None = None  # with so many blocks, queries are scaled as if the heads split the width


_LLAMA = GgufFamily(
    "llama",
    _ATTENTION | _MLP,
    biases=(*_QKV, "attn_output", *_MLP.values()),
    scalings=("linear", "yarn", "llama3", "longrope"),
    interleaves=True,
)
_GEMMA2 = GgufFamily(
    "gemma2",
    _ATTENTION | _MLP | _GEMMA_NORMS,
    assumes={"hidden_activation": _TANH_GELU, "use_bidirectional_attention": (None, False)},
    settings={key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")},
    scalings=("linear",),
    ties=True,
    norm_offset=1.0,
    window_period=2,
    wide_query_blocks=46,
)
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA, roles=_ATTENTION | _ROUTER, settings={"expert_used_count": "num_experts_per_tok"}),
    "qwen2": GgufFamily("qwen2", _ATTENTION | _MLP, _QKV, splits_width=True),
    "qwen3": GgufFamily("qwen3", _ATTENTION | _MLP | _QK_NORMS),
    "qwen2_moe": GgufFamily(
        "qwen2moe",
        _ATTENTION | _ROUTER | _SHARED_EXPERT,
        _QKV,
        assumes={**_SILU, "norm_topk_prob": (False,)},
        settings={**_ROUTED, "expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
        splits_width=True,
        ties=False,
    ),
    "qwen3_moe": GgufFamily(
        "qwen3moe", _ATTENTION | _ROUTER | _QK_NORMS, assumes={**_SILU, "norm_topk_prob": (True,)}, settings=_ROUTED
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        architecture="gemma3",
        roles={**_GEMMA2.roles, **_QK_NORMS},
        assumes={**_GEMMA2.assumes, "attn_logit_softcapping": (None,), "final_logit_softcapping": (None,)},
        settings={},
        ties=None,
        window_period=6,
        wide_query_blocks=62,
    ),
    "phi3": GgufFamily(
        "phi3",
        _ATTENTION | _MLP | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
        scalings=("longrope",),
        splits_width=True,
    ),
    "gpt2": GgufFamily(
        "gpt2",
        _GPT2 := {
            "ln_1": "attn_norm",
            "attn.c_attn": "attn_qkv",
            "attn.c_proj": "attn_output",
            "ln_2": "ffn_norm",
            "mlp.c_fc": "ffn_up",
            "mlp.c_proj": "ffn_down",
        },
        biases=(*_GPT2.values(), "output_norm"),
        assumes={
            "activation_function": _TANH_GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
    ),
}
WITH_VISION = {"gemma3": "gemma3_text"}  # llama.cpp keeps the vision tower in a second file


def family_of(config: PretrainedConfig) -> GgufFamily:
    if (family := FAMILIES.get(WITH_VISION.get(config.model_type, config.model_type))) is None:
        known = ", ".join([*FAMILIES, *WITH_VISION])
        raise undescribed(f"a {config.model_type} model. It knows {known}")
    return family


def undescribed(what: str) -> InputError:
    return InputError(f"awq can't describe to llama.cpp {what}. Use a format other than GGUF.")
