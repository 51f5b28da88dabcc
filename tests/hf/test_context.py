import pytest
from transformers import AutoConfig

from awq.hf.context import context_length
from awq.hf.text.tokens import fit_length

ORIGINAL = {"original_max_position_embeddings": 16}


@pytest.mark.parametrize("key", ["rope_type", "type"])
@pytest.mark.parametrize(
    ("kind", "more", "expected"),
    [
        ("linear", {}, 256),
        ("dynamic", {}, 256),
        ("yarn", {}, 256),
        ("yarn", {"original_max_position_embeddings": 64}, 256),
        ("yarn", ORIGINAL, 64),
        ("llama3", {"original_max_position_embeddings": 32, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 64),
        ("longrope", {**ORIGINAL, "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}, 64),
    ],
)
def test_each_scaling_by_four(key, kind, more, expected):
    config = AutoConfig.for_model("llama", max_position_embeddings=64, rope_scaling={key: kind, "factor": 4.0, **more})
    assert context_length(config) == fit_length(config, 1, 1000) == expected


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("gpt2", {"n_positions": 48}, 48),
        ("mpt", {"max_seq_len": 48}, 48),
        ("llava", {"text_config": {"model_type": "llama", "max_position_embeddings": 48}}, 48),
        ("gemma3_text", {"max_position_embeddings": 48, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 48),
        ("bloom", {}, None),
    ],
)
def test_each_spelling(model_type, settings, expected):
    assert context_length(AutoConfig.for_model(model_type, **settings)) == expected
