"""gpt-oss: its experts on the op, and all of it on the engine."""

import pytest
import torch
from support.checkpoints import relative_error
from support.engines import TOLERANCE, assert_greedy, expected_logits, left_padded, prompts_of, runner_of
from support.every_plan import gpu_dtypes
from support.gpt_oss import dense_gpt_oss, gpt_oss_model, quantize_gpt_oss_experts
from support.tiny import save_tiny, token_ids

from awq import AutoAWQForCausalLM
from awq.engine.mirror.checks import UnsupportedError, family_of
from awq.engine.mirror.generate import MirroredEngine
from awq.errors import InputError
from awq.ops.dispatch import warn_once

PROMPTS = prompts_of(40, 1, 8)


def error(engine):
    text = PROMPTS[0]
    return relative_error(engine.logits(text).float().cpu(), expected_logits(engine.model, text[:1], [*text[1:], 0]))


def test_the_op_gives_the_logits_and_gradients_of_transformers_experts():
    stock, ids, results = quantize_gpt_oss_experts(model := dense_gpt_oss()), token_ids(2, 9), []
    for each in (model, stock):
        trained = each.model.layers[0].self_attn.o_proj.weight.requires_grad_()
        output = each(ids, labels=ids, use_cache=False)
        results.append((output.logits, torch.autograd.grad(output.loss, trained)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("constant", ["limit", "alpha"])
def test_a_gate_with_another_constant_is_not_taken_for_the_kernels(constant):
    model = dense_gpt_oss()
    setattr(model.model.layers[0].mlp.experts, constant, 2.0)
    with pytest.raises(InputError, match="no grouped kernel"):
        quantize_gpt_oss_experts(model)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_engine_matches_transformers_and_records_its_steps(device, dtype, caplog):
    if dtype and device == "cuda" and dtype not in gpu_dtypes():
        pytest.skip("Turing has no bf16")
    warn_once.cache_clear()
    engine = MirroredEngine(model := gpt_oss_model(device, dtype))
    assert error(engine) < TOLERANCE[model.dtype]
    assert_greedy(model, PROMPTS, engine.generate(**left_padded(PROMPTS, device), max_new_tokens=8), 8)
    assert runner_of(engine).recordings.recorded
    assert caplog.messages == []


def test_the_engine_follows_writes_to_sinks_and_biases(device):
    engine = MirroredEngine(model := gpt_oss_model(device))
    block = model.model.layers[0]
    for tensor in (block.self_attn.sinks, block.mlp.router.bias, block.mlp.experts.gate_up_bias):
        tensor.data.neg_()
        assert error(engine) < TOLERANCE[model.dtype]


def test_a_quantized_cache_leaves_the_scores_where_the_sinks_expect_them(device):
    assert 1e-4 < error(MirroredEngine(gpt_oss_model(device), kv_bits=8)) < 0.03


def test_a_checkpoint_runs_on_the_engine_and_its_source_does_not(tmp_path, caplog):
    model = AutoAWQForCausalLM.from_pretrained(save_tiny(tmp_path / "source", dense_gpt_oss().bfloat16()))
    with pytest.raises(UnsupportedError, match="can't run as one op"):
        family_of(model.model)
    model.quantize(quant_config={"q_group_size": 32}, calib_data=prompts_of(*[16] * 4), max_calib_seq_len=16)
    model.save_quantized(tmp_path / "out")
    warn_once.cache_clear()
    caplog.clear()
    loaded = AutoAWQForCausalLM.from_quantized(tmp_path / "out", device_map="cpu")
    assert_greedy(loaded.model, PROMPTS, loaded.generate(**left_padded(PROMPTS, "cpu"), max_new_tokens=4), 4)
    assert caplog.messages == []
    torch.testing.assert_close(loaded.model.state_dict(), model.model.state_dict(), check_dtype=False)
