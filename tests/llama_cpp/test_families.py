"""Each family's file, in the real llama.cpp."""

import pytest
import torch
from support.checkpoints import logits, relative_error
from support.gguf_models import AWKWARD, FAMILIES, byte_level, read_back, save_source, tiny
from support.runs import divergence, quantize_folder
from support.tiny import token_ids
from transformers import AutoTokenizer

from awq.checkpoint.reader import Checkpoint
from awq.errors import InputError
from awq.gguf.description import describe
from awq.gguf.writer import write_gguf
from awq.hf.load import load_model
from awq.quantize.estimate import estimate
from awq.quantize.options import Options

IDS = token_ids(1, 48)
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1 + n / 8 for n in range(8)],
    "long_factor": [2.0 + n for n in range(8)],
}


def loaded(folder):
    return load_model(Checkpoint(folder), "cpu", torch.float32)


def exact_logits(model):
    model.set_attn_implementation("eager")  # in transformers 4, the others ignore Gemma 2's cap on the scores
    return logits(model, IDS)


def dense_file(folder):
    """The file of a model with nothing rounded, and that model."""
    model = loaded(folder)
    description = describe(Checkpoint(folder), model)
    tensors = (slot.arrange((), None, model.get_parameter) for slot in description.slots)
    write_gguf(path := folder / "dense.gguf", description, "Q8_0", {}, tensors)
    return path, model


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_runs_what_was_measured(family, llama_cpp, tmp_path):
    source = save_source(tmp_path / "source", family, dtype=torch.bfloat16)
    result = quantize_folder(source, out := tmp_path / "out.gguf", samples=4, format="gguf", gguf_type="Q4_0")
    ours = read_back(out, original := loaded(source))
    # One at a time, since transformers fails to build a batch's sliding window under torch 2.4.
    losses = [divergence(ours, original, sample) for sample in torch.cat(result.samples.held_out).split(1)]
    assert result.evaluation.kl == pytest.approx(sum(losses) / len(losses), rel=0.01)
    assert 0 < result.evaluation.kl < 0.2
    assert (
        result.quantized_bytes
        == out.stat().st_size
        == estimate(source, Options(format="gguf", gguf_type="Q4_0")).weight_bytes
    )
    assert llama_cpp.tokens(out, AWKWARD) == AutoTokenizer.from_pretrained(source)(AWKWARD).input_ids

    expected = exact_logits(ours)
    assert relative_error(llama_cpp.logits(llama_cpp.requantized(out, "F32"), IDS), expected) < 2e-3
    # On the file itself it rounds each layer's inputs to 8 bits, which may send a token to another expert.
    assert ((llama_cpp.logits(out, IDS) - expected).norm(dim=2) / expected.norm(dim=2)).median() < 0.04


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
        (
            "llama",
            {
                "rope_scaling": {
                    "rope_type": "llama3",
                    "factor": 8.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 64,
                }
            },
        ),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}}),
        (
            "qwen3",
            {
                "rope_scaling": {
                    "rope_type": "yarn",
                    "factor": 4.0,
                    "attention_factor": 1.5,
                    "original_max_position_embeddings": 32,
                }
            },
        ),
        ("gemma3_text", {"rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("phi3", {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 32}),
        ("phi3", {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 512, "max_position_embeddings": 4096}),
        ("gemma2", {"num_hidden_layers": 46, "head_dim": 32}),
        ("gpt2", {"n_inner": 96, "tie_word_embeddings": False}),
    ],
)
def test_settings_reach_llama_cpp(family, settings, llama_cpp, tmp_path):
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in settings.items()}
    path, model = dense_file(save_source(tmp_path, family, **settings))
    assert relative_error(llama_cpp.logits(path, IDS), exact_logits(model)) < (3e-3 if family != "gemma2" else 0.02)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu', where it assumes"),
        ("qwen2", {"head_dim": 32}, "4 heads of 32 in a width of 64"),
        ("qwen3", {"attention_bias": True}, "that has model.layers.0.self_attn.q_proj.bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "that has model.layers.1.mlp.gate_proj.weight"),
        ("qwen2_moe", {"tie_word_embeddings": True}, "head is tied"),
        ("gemma2", {"tie_word_embeddings": False}, "head is not tied"),
        ("gemma2", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar=64"),
        ("gemma2", {"final_logit_softcapping": None}, "without final_logit_softcapping"),
        ("gemma2", {"layer_types": ["sliding_attention"] * 2}, "one block in 2"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 1.0, "beta_fast": 8.0}}, "beta_fast=8"),
        ("gemma2", {"rope_scaling": {"rope_type": "yarn", "factor": 1.0}}, "rope_type='yarn'"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_before_the_weights(family, settings, message, tmp_path):
    tiny(family, **settings).config.save_pretrained(tmp_path / "source")
    byte_level().save_pretrained(tmp_path / "source")
    with pytest.raises(InputError, match=f"can't describe to llama.cpp .*{message}"):
        quantize_folder(tmp_path / "source", tmp_path / "out.gguf", format="gguf")
    assert list(tmp_path.iterdir()) == [tmp_path / "source"]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mistral", {"sliding_window": 16}, "past 16 tokens"),
        ("gemma3", {}, "language model alone"),
        ("llama", {}, None),
    ],
)
def test_what_the_file_lacks_is_said_first(family, settings, message, tmp_path):
    warnings = estimate(save_source(tmp_path, family, **settings), Options(format="gguf")).warnings
    assert [message in warning for warning in warnings] == [True] * bool(message)
