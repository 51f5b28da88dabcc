"""W4A8 and W4A4 on the engine.

A last bit can flip an input's code, and all that follows in that sequence then differs by the scheme's own error. So
these tests run many short sequences, and judge the typical one.
"""

import pytest
import torch
from support.checkpoints import relative_error
from support.engines import expected_logits, left_padded, prompts_of, small_model
from support.foreign import typical_error
from support.transformed import both_schemes, transformed_weight

from awq.engine import recording
from awq.engine.mirror.generate import MirroredEngine
from awq.formats.transformed import INPUT_BITS
from awq.modules.quant_linear import QuantLinear
from awq.ops import dispatch, integer
from awq.quant.choices import W4A4, W4A8

PROMPTS = prompts_of(*[1, 2, 3] * 7)
ERROR_IN_16_BITS = {W4A8: 0.05, W4A4: 0.15}  # of one block: there a few codes flip, and each block multiplies them
MODELS = {"llama": {"attention_bias": True, "mlp_bias": True}, "gemma2": {}, "phi3": {}}


def error(engine):
    found = torch.stack([engine.logits(prompt)[-1].float().cpu() for prompt in PROMPTS])
    return typical_error(found, torch.cat([expected_logits(engine.model, prompt, [0]) for prompt in PROMPTS]))


def generate(model, **settings):
    return model.generate(**left_padded(PROMPTS, getattr(model, "model", model).device), max_new_tokens=3, **settings)


@both_schemes
@pytest.mark.parametrize("model_type", MODELS)
def test_logits_match_the_unfused_model(device, model_type, scheme, said):
    settings = {**MODELS[model_type], "num_hidden_layers": 2 if device == "cpu" else 1}
    model, slow_calls = small_model(device, model_type, scheme=scheme, **settings), dispatch.slow_calls()
    assert error(MirroredEngine(model)) < (1e-4 if device == "cpu" else ERROR_IN_16_BITS[scheme])
    assert said() == [] and dispatch.slow_calls() == slow_calls


@both_schemes
def test_decoding_gives_the_unfused_models_tokens(scheme):
    model = small_model("cpu", scheme=scheme)
    assert (generate(MirroredEngine(model)) == generate(model)).all(1).float().mean() > 0.6


@pytest.mark.parametrize("kv_bits", [None, 4])
@both_schemes
def test_a_layer_is_four_matmuls_and_the_tape_holds_them(monkeypatch, scheme, kv_bits):
    model, calls, linear = small_model("cpu", scheme=scheme), [], integer.linear
    monkeypatch.setattr(recording, "MAX_TAPE_TOKENS", len(PROMPTS))
    engine = MirroredEngine(model, kv_bits=kv_bits)
    expected = generate(engine)
    monkeypatch.setattr(integer, "linear", lambda *arguments: calls.append(None) or linear(*arguments))
    assert torch.equal(generate(engine), expected)
    assert len(calls) == 4 * model.config.num_hidden_layers  # the prompts', and none for the steps
    monkeypatch.setattr(recording, "MAX_TAPE_TOKENS", 0)
    assert torch.equal(generate(MirroredEngine(model, kv_bits=kv_bits)), expected)


def test_a_quantized_cache_adds_little(device):
    model, (text,) = small_model(device, scheme=W4A8), prompts_of(24)
    expected = MirroredEngine(model).logits(text).float()
    errors = [relative_error(MirroredEngine(model, kv_bits=bits).logits(text).float(), expected) for bits in (8, 4)]
    assert 0 < errors[0] < 0.1 and errors[0] < errors[1] < 0.5


def test_a_layer_that_gets_another_transform_is_followed():
    model = small_model("cpu", scheme=W4A4)
    engine = MirroredEngine(model)
    before, layer = engine.logits(PROMPTS[2]).clone(), model.model.layers[0].self_attn.v_proj
    other = transformed_weight(layer.out_features, layer.in_features, INPUT_BITS[W4A4], "another")
    layer.load_state_dict(layer.state_dict() | {"transform_left": QuantLinear(other).state_dict()["transform_left"]})
    assert relative_error(engine.logits(PROMPTS[2]), before) > 0.1
    assert error(engine) < 1e-4
