"""Layers in GPTQ's activation order, on the engine."""

import pytest
import torch
from support.engines import assert_greedy, left_padded, prompts_of, runner_of
from support.ordered_models import ordered_model

from awq.engine.mirror.generate import MirroredEngine
from awq.ops.dispatch import warn_once

PROMPTS = prompts_of(21, 4)


def generate(engine):
    return engine.generate(**left_padded(PROMPTS, engine.model.device), max_new_tokens=6, prompt_lookup_num_tokens=0)


@pytest.mark.parametrize("shared", [True, False])
def test_steps_are_recorded_and_layers_of_one_order_are_joined(device, shared, caplog):
    warn_once.cache_clear()
    engine = MirroredEngine(model := ordered_model(device, shared))
    assert_greedy(model, PROMPTS, generate(engine), 6)
    assert caplog.messages == []
    recorded = runner_of(engine).recordings.recorded
    assert recorded and all(recorded.values())
    attention = model.model.layers[0].self_attn
    buffers = {getattr(attention, f"{name}_proj").packed.untyped_storage().data_ptr() for name in "qkv"}
    assert len(buffers) == (1 if shared else 3)


def test_the_engine_follows_a_change_of_order(device, said):
    engine = MirroredEngine(model := ordered_model(device, True))
    before = generate(engine)
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].self_attn.v_proj):
        layer.input_order = layer.input_order.flip(0)
    assert_greedy(model, PROMPTS, after := generate(engine), 6)
    assert not torch.equal(after, before)
    assert said() == []
