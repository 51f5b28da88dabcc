"""A tiny config of any architecture of transformers, with every kind of block that its default config has."""

import re
from typing import Any

from transformers import CONFIG_MAPPING, PretrainedConfig

VOCABULARY, LAYERS = 512, 4
_DEPTH = re.compile(r"(num_hidden|num|n|num_(en|de)coder|(en|de)coder)_layers?|depth|num_blocks")
# A setting takes the value of the first pattern that matches its name, if its own is a larger number.
SIZES = {
    r"\w*vocab\w*": VOCABULARY,
    r"(index\w*|linear_num\w*|mamba_n\w*)_heads": 4,
    r"\w*(key_value|kv)_(n_)?heads|num_query_groups": 2,
    r"\w*heads|n_head": 4,
    r"qk_head_dim": 64,
    r"\w*head_(dim|size)|d_head|dim_head|d_kv|kv_channels|mamba_(d_head|headdim)": 32,
    r"rotary_dim|mamba_dt_rank|\w*state(_size)?|\w*chunk_size|\w*window(_size)?|index_topk|indexer_budget": 16,
    r"\w*(lora_rank|lowrank)|\w*(moe|expert)_\w*(intermediate|hidden)_size|hidden_size_per_layer_input": 64,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|feed_forward_size|mlp_dim": 256,
    r"\w*hidden_size\w*|d_model|n_embd|emb_dim|\w*embed\w*_(dim|size)|lru_width": 128,
    r"\w*_output_dim|projector_input_dim|adapter_(in_dim|out_dim|input_size)": 128,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|n_group|n_groups|num_expert_group|zero_expert_num": 2,
    r"\w*experts": 8,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
}
# What some architectures need beside that. A nested config's settings are under its own type.
_ROUTED = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_MAMBAS = ["linear_attention"] * 3 + ["hybrid"]  # the hybrid layers share their attention, which stays unquantized
_HYBRID = {"num_hidden_layers": 12, "layers_block_type": _MAMBAS * 3, "attention_hidden_size": 256}
_HYBRID |= {"attention_head_dim": 64}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
OWN: dict[str, dict[str, Any]] = {
    "bamba": {"mamba_n_heads": 8, "attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},  # the other is never causal
    "blt": {"vocab_size": 260},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4}},
    "deepseek_v2": _ROUTED,
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 0},
    "dots1": _ROUTED,
    "dots3_note_text": {"head_dim": 64},
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_n_heads": 32},
    "granitemoehybrid": {"mamba_n_heads": 8, "layer_types": ["mamba", "attention"] * 2},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_layers": [1, 3],
        "kv_source_layers": [0, 1, 2, 1],
        "index_num_heads": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [32, 96], "axial_pos_shape": [16, 32]},
    "xlnet": {"d_inner": 512},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": {**_HYBRID, "hybrid_layer_ids": [3, 7, 11], "n_mamba_heads": 8, "mamba_headdim": 32, "kv_channels": 32},
    **{name: {"head_dim": 32} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}


def tiny_config(model_type: str) -> PretrainedConfig:
    kind = CONFIG_MAPPING[model_type]
    return kind.from_dict(_shrunk(kind().to_dict()))


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    depth = next((value for key, value in settings.items() if _DEPTH.fullmatch(key) and type(value) is int), 0)
    lists = {key: value for key, value in settings.items() if isinstance(value, list | tuple)}
    by_layer = {key: value for key, value in lists.items() if len(value) == depth}
    # The first layer of each kind, the last, and as many of the first as it takes.
    kinds = {repr([each[layer] for each in by_layer.values()]): layer for layer in reversed(range(depth))}
    layers = sorted([*dict.fromkeys([*sorted(kinds.values())[:LAYERS], depth - 1, *range(depth)])][:LAYERS])
    tiny = {key: _value(key, value) for key, value in settings.items()}
    tiny |= {key: [_value(key, value[layer]) for layer in layers] for key, value in by_layer.items() if depth > LAYERS}
    if own := settings.get("per_layer_config"):
        numbers = {int(layer): _shrunk(each) for layer, each in own.items()}
        tiny["per_layer_config"] = {index: numbers[layer] for index, layer in enumerate(layers) if layer in numbers}
    if "is_decoder" in tiny:  # BERT and its kin are causal only then
        tiny["is_decoder"] = True
    if "kv_lora_rank" in tiny:  # latent attention has as many heads of keys as of queries
        tiny["num_key_value_heads"] = tiny["num_attention_heads"]
    return tiny | OWN.get(str(settings.get("model_type")), {})


def _value(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return value if key in ("id2label", "label2id") else _shrunk(value)
    if re.search(r"token_(id|index)$", key):
        return [_token(each) for each in value] if isinstance(value, list) else _token(value)
    if type(value) is not int:
        return value
    size = LAYERS if _DEPTH.fullmatch(key) else next((SIZES[each] for each in SIZES if re.fullmatch(each, key)), value)
    return min(value, size)


def _token(token: Any) -> Any:
    return token if type(token) is not int or token < VOCABULARY else VOCABULARY - 1 - token % 50
