"""Tiny random models of many architectures. They are data: awq has no code for any of them."""

import torch
from support.tiny import SETTINGS, tiny_model, with_outliers
from transformers import AutoConfig, AutoModelForImageTextToText

# Each has the settings that it needs beyond the usual, and how many inputs of its last block can take scales.
DENSE = {
    "bloom": ({}, 3),
    "codegen": ({"rotary_dim": 8}, 2),
    "cohere": ({}, 3),
    "falcon": ({"head_dim": None}, 2),
    "gemma": ({}, 4),
    "gemma2": ({}, 4),
    "gemma3_text": ({}, 4),
    "glm4": ({}, 4),
    "gpt2": ({}, 3),
    "gpt_bigcode": ({"num_key_value_heads": None}, 3),
    "gpt_neox": ({}, 3),
    "gptj": ({"rotary_dim": 8}, 2),
    "granite": ({"residual_multiplier": 0.5, "logits_scaling": 2.0, "embedding_multiplier": 3.0}, 4),
    "llama": ({}, 4),
    "mistral": ({}, 4),
    "mpt": ({}, 3),
    "nemotron": ({}, 3),
    "olmo": ({}, 2),
    "olmo2": ({}, 2),
    "opt": ({"ffn_dim": 128}, 4),
    "persimmon": ({}, 3),
    "phi": ({}, 2),
    "phi3": ({}, 4),
    "qwen2": ({}, 4),
    "qwen3": ({}, 4),
    "stablelm": ({}, 4),
    "starcoder2": ({}, 3),
}

_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
MIXTURES = {
    "deepseek_v3": ({**_ROUTED, **_LATENT, **_GROUPED, "num_key_value_heads": 4, "head_dim": None}, 6),
    "mixtral": ({"num_local_experts": 8}, 3),
    "olmoe": ({"num_experts": 8, "num_experts_per_tok": 2}, 3),
    "qwen2_moe": ({**_ROUTED, "num_experts": 8, "shared_expert_intermediate_size": 128}, 4),
    "qwen3_moe": ({**_ROUTED, "num_experts": 8}, 3),
}

# Their experts are held or called otherwise: transposed, with biases, without a gate, or with weighted inputs.
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}
_DBRX = {"d_model": 64, "n_heads": 4, "n_layers": 2, "max_seq_len": 128, "head_dim": None, "num_key_value_heads": None}
UNUSUAL_MIXTURES = {
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    "llama4_text": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size_mlp": 128},
    "nemotron_h": {
        **_ROUTED,
        **_MAMBA,
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 8,
        "moe_shared_expert_intermediate_size": 64,
    },
    "dbrx": {
        **_DBRX,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 128, "moe_num_experts": 8, "moe_top_k": 2},
    },
    "aria_text": {"moe_num_experts": 8, "moe_topk": 2, "moe_num_shared_experts": 1},
    "ergo": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "first_dense_intermediate_size": 128,
        "shared_intermediate_size": 64,
    },
}

# The vision towers are larger than the language parts, so that size alone can't tell them apart.
_TOWER = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
_IMAGES = {"image_size": 16, "patch_size": 8}
IMAGE_TOKEN = 260
VISION_LANGUAGE = {
    "gemma3": (
        {
            "text_config": SETTINGS,
            "vision_config": {**_TOWER, **_IMAGES},
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE_TOKEN,
        },
        4,
    ),
    "llava": (
        {
            "text_config": {"model_type": "llama", **SETTINGS},
            "vision_config": {"model_type": "clip_vision_model", **_TOWER, **_IMAGES},
            "image_token_index": IMAGE_TOKEN,
        },
        4,
    ),
}

ARCHITECTURES = {**DENSE, **MIXTURES, **VISION_LANGUAGE}


def build(architecture, **changes):
    settings = {**ARCHITECTURES[architecture][0], **changes}
    if architecture not in VISION_LANGUAGE:
        return tiny_model(architecture, **settings)
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in settings.items()}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return with_outliers(AutoModelForImageTextToText.from_config(AutoConfig.for_model(architecture, **settings)))
