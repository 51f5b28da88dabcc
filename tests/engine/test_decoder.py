"""The decoder's logits against transformers' own, family by family."""

import copy

import pytest
import torch
from support.checkpoints import load, logits, relative_error
from support.engines import (
    TOLERANCE,
    assert_greedy,
    engine_of,
    expected_logits,
    left_padded,
    prompts_of,
    run_all,
    small_model,
    sparse_blocks,
)
from support.every_plan import gpu_dtypes
from support.foreign import twins
from support.vision_models import needs_family

from awq.engine.mirror.checks import UnsupportedError, family_of
from awq.engine.mirror.families import FAMILIES
from awq.engine.mirror.generate import MirroredEngine
from awq.engine.request import Request
from awq.ops import cpu_support

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
ORIGINAL = {"original_max_position_embeddings": 32}
LONGROPE = {
    **ORIGINAL,
    "head_dim": 32,
    "hidden_size": 128,
    "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 16, "long_factor": [4.0] * 16},
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LATE_QUERIES = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 32.0, "original_max_position_embeddings": 4}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.4,
    "logits_scaling": 5.0,
}
MODELS = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "theta": ("llama", {"rope_theta": 50.0, "rms_norm_eps": 0.05}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}}),
    "dense layers": ("llama", {"skip": ("0.self_attn.k_proj", "down_proj")}),
    "odd widths": ("llama", {"head_dim": 40, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **MIXED}),
    "qwen3": ("qwen3", {}),
    "gemma": ("gemma", {}),
    "exact gelu": ("llama", {"hidden_act": "gelu"}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, **MIXED}),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 24, "rope_local_base_freq": 50.0, **MIXED}),
    "phi3": ("phi3", {"sliding_window": 7, "partial_rotary_factor": 0.75}),
    "longrope": ("phi3", LONGROPE),
    "ministral3": ("ministral3", {"rope_parameters": {**LATE_QUERIES, "llama_4_scaling_beta": 0.5}}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "use_sliding_window": True, **MIXED}),
    "granite": ("granite", {**MULTIPLIERS, "rms_norm_eps": 0.05}),
    "glm": ("glm", {"rope_theta": 50.0}),
    "glm4": ("glm4", {"rope_theta": 50.0}),
    "mixtral": ("mixtral", {"sliding_window": 6}),
    "qwen2_moe": ("qwen2_moe", {"rope_theta": 50.0}),
    "dense shared expert": ("qwen2_moe", {"norm_topk_prob": True, "skip": ("gate_proj", "down_proj")}),
    "qwen3_moe": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}),
    "mlp_only_layers": ("qwen3_moe", {"num_hidden_layers": 4, "mlp_only_layers": [3], "decoder_sparse_step": 2}),
    "olmoe": ("olmoe", {}),
    "clip_qkv": ("olmoe", {"clip_qkv": 0.7, "attention_bias": True, "norm_topk_prob": True}),
}


def model_of(device, name, **changes):
    model_type, settings = MODELS[name]
    needs_family(model_type)
    return small_model(device, model_type, **copy.deepcopy(settings), **changes)


def check_against_transformers(model, said):
    """A padded batch in small chunks, then decoding, against each sequence alone."""
    prompts = prompts_of(19, 1, 8)
    engine, found = engine_of(model), []
    engine.scheduler.chunk_tokens, logits = 7, engine.decoder.logits
    engine.decoder.logits = lambda hidden, top: found.append(logits(hidden)) or found[-1]
    run_all(engine, [Request(prompt, 1) for prompt in prompts])
    found = torch.cat(found).float().cpu()
    expected = torch.cat([expected_logits(model, prompt, [0]) for prompt in prompts])
    assert relative_error(found, expected) < TOLERANCE[model.dtype]

    assert_greedy(
        model, prompts, MirroredEngine(model).generate(**left_padded(prompts, model.device), max_new_tokens=9), 9
    )
    assert said() == []


def test_every_family_is_tested():
    assert {model_type for model_type, _ in MODELS.values()} == FAMILIES.keys() - {"gpt_oss"}  # see test_gpt_oss.py


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_the_unfused_model(device, name, said):
    check_against_transformers(model_of(device, name), said)


@pytest.mark.parametrize("name", ["ministral3", "smollm3", "granite", "glm", "glm4"])
def test_unquantized_models(device, name, said):
    check_against_transformers(model_of(device, name, skip=("_proj",)), said)


def test_granites_multipliers_are_followed_while_the_blocks_agree(said):
    engine, prompts = MirroredEngine(model := model_of("cpu", "granite")), prompts_of(9)
    first, second = model.model.layers
    first.residual_multiplier = second.residual_multiplier = 4.0
    assert_greedy(model, prompts, engine.generate(**left_padded(prompts, "cpu"), max_new_tokens=6), 6)
    assert said() == []
    first.residual_multiplier = 1.0
    with pytest.raises(UnsupportedError, match="from block to block"):
        family_of(model)


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "granite", "qwen2_moe", "clip_qkv"])
def test_bfloat16(device, name, said):
    if device == "cuda" and torch.bfloat16 not in gpu_dtypes():
        pytest.skip("Turing has no bf16")
    check_against_transformers(model_of(device, name, dtype=torch.bfloat16), said)


def test_unquantized_experts(device, said):
    model = small_model(device, "mixtral", skip=("experts",))
    if isinstance(sparse_blocks(model)[0].experts, torch.nn.ModuleList):
        pytest.skip("transformers 4 doesn't stack them")
    check_against_transformers(model, said)


def test_longrope_has_the_frequencies_of_the_texts_length(device, said):
    model = small_model(device, "phi3", **LONGROPE)
    engine = MirroredEngine(model, reuse_cache=True)
    for length in (40, 27, 33):  # the prompts share their beginning, which must not be reused across the switch
        prompts = prompts_of(length)
        assert_greedy(model, prompts, engine.generate(**left_padded(prompts, device), max_new_tokens=6), 6)
    prompts = prompts_of(28)
    output = engine.generate(**left_padded(prompts, device), max_new_tokens=12)
    assert_greedy(model, prompts, output[:, :33], 5)
    assert_greedy(model, output[:, :33].tolist(), output, 7)
    assert said() == []


@pytest.mark.parametrize("scaling", ["yarn", "linear"])
def test_a_scaling_extends_the_context(device, said, scaling):
    model = small_model(device, "qwen2", max_position_embeddings=32, **MODELS[scaling][1])
    prompts = prompts_of(100)
    assert_greedy(model, prompts, MirroredEngine(model).generate(**left_padded(prompts, device), max_new_tokens=4), 4)
    assert said() == []


def test_dynamic_scaling_past_the_context_goes_to_transformers_and_leaves_no_trace(device, said):
    model = small_model(device, max_position_embeddings=16, **MODELS["dynamic"][1])
    engine, prompts = MirroredEngine(model), prompts_of(9)
    assert engine.generate(**left_padded(prompts_of(60), device), max_new_tokens=2).shape == (1, 62)
    assert "dynamic" in said()[0]
    assert_greedy(model, prompts, engine.generate(**left_padded(prompts, device), max_new_tokens=7), 7)
    assert len(said()) == 1


def test_texts_on_both_sides_of_longropes_switch_share_a_batch(device):
    model, prompts = small_model(device, "phi3", **LONGROPE), prompts_of(40, 9)
    assert_greedy(model, prompts, MirroredEngine(model).generate(**left_padded(prompts, device), max_new_tokens=6), 6)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_cpu_rounds_inputs_to_16_bits_unless_a_dtype_is_given(tmp_path, model_type):
    folder, prompt = twins(tmp_path, model_type)[0], prompts_of(40)[0]
    exact, rounded = (MirroredEngine(load(folder, dtype=dtype).model).logits(prompt) for dtype in ("float32", None))
    expected = logits(load(folder), torch.tensor([prompt]))[0]
    assert relative_error(exact, expected) < 1e-5 and relative_error(rounded, expected) < 2**-11
    if cpu_support.extension().instruction_set() in ("avx2", "avx512-vnni"):
        assert not torch.equal(rounded, exact)
