import copy
from dataclasses import replace

import pytest
import torch
from support.checkpoints import load, logits, relative_error
from support.runs import divergence, quantize_folder
from support.solving import assert_same_weights, rounded_to_nearest, solve
from support.tiny import tiny_model, token_ids

from awq.errors import InputError
from awq.hf.tree import working_copy
from awq.quantize.options import EFFORTS, SCALES_ONLY
from awq.quantize.trace.chain import BlockChain

SAMPLES = token_ids(96, 32).split(8)


def one_block(architecture="llama"):
    return tiny_model(architecture, num_hidden_layers=1).requires_grad_(False)


def error(found, original):
    unseen = token_ids(32, 32, seed=1)
    return relative_error(logits(found, unseen), logits(original, unseen))


def test_each_effort_loses_less_than_the_one_before(source, tmp_path, device):
    for effort in EFFORTS:
        quantize_folder(source, tmp_path / effort, device, samples=48, effort=effort, group_size=32)
    fast, default, best = (divergence(load(tmp_path / effort), tiny_model()) for effort in EFFORTS)
    assert 0.75 * divergence(rounded_to_nearest(tiny_model()), tiny_model()) > fast > default > best


@pytest.mark.parametrize(("effort", "attentions", "mlps"), [("fast", 1, 1), ("default", 3, 3)])
def test_a_batch_passes_each_part_of_a_block_only_so_often(effort, attentions, mlps):
    model, passes = one_block(), []

    def count(block):
        for layer in (block.self_attn.o_proj, block.mlp.down_proj):
            layer.register_forward_hook(lambda layer, *_: passes.append(layer.in_features))

    solve(model, effort=effort, edit=count)
    assert (passes.count(64), passes.count(128)) == (attentions, mlps)


def test_aiming_at_the_original_outputs_undoes_earlier_errors():
    model = tiny_model()
    aimed, plain = (solve(model, effort=replace(EFFORTS["fast"], refits=r), samples=SAMPLES) for r in (True, False))
    assert error(aimed.model, model) < error(plain.model, model)


@pytest.mark.parametrize(
    ("architecture", "dtype", "effort"),
    [
        ("qwen2", torch.bfloat16, "default"),
        ("gemma", torch.float16, "fast"),
        ("gemma", torch.bfloat16, "best"),
        ("phi3", torch.float16, "default"),
    ],
)
def test_the_streams_are_those_of_the_original_and_of_the_stored_model(architecture, dtype, effort):
    """Folded norms, biases and scales are rounded for storage before later layers are fitted to them."""
    model, unseen = working_copy(one_block(architecture), torch.device("cpu"), dtype), token_ids(2, 20, seed=1)
    before = copy.deepcopy(model)
    result = solve(model, effort=effort, samples=SAMPLES, held_out=[unseen])
    assert_same_weights(model, before)
    assert {tensor.dtype for tensor in result.blocks[0].parameters.values()} == {dtype}
    for each, stream in ((before.float(), result.batches[-1].original), (result.model, result.batches[-1].quantized)):
        hidden, (call,) = BlockChain(each).record(unseen)
        assert relative_error(stream, call(each.model.layers[0], hidden)) < 1e-5


@pytest.mark.parametrize("effort", EFFORTS)
def test_a_run_repeats_bit_for_bit_whatever_is_held_out(effort, device):
    model, state = one_block(), torch.get_rng_state()
    first = solve(model, device, effort, SAMPLES)
    second = solve(model, device, effort, SAMPLES, held_out=[token_ids(2, 9, seed=1)])
    assert_same_weights(first.model, second.model)
    assert torch.equal(first.batches[0].quantized, second.batches[0].quantized)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.parametrize("effort", EFFORTS)
def test_streams_too_large_for_the_gpu_stay_on_the_host_and_give_the_same(effort, monkeypatch):
    expected = solve(tiny_model(), "cuda", effort, SAMPLES)
    monkeypatch.setattr("awq.quantize.solve.streams.STREAM_SHARE", 0)
    found = solve(tiny_model(), "cuda", effort, SAMPLES)
    assert expected.batches[0].quantized.is_cuda and found.batches[0].quantized.is_pinned()
    assert_same_weights(found.model, expected.model)


def test_tuning_is_kept_only_if_it_helps_on_text_that_it_did_not_see(monkeypatch):
    model, effort = one_block(), replace(EFFORTS["best"], grids=1, sweeps=0, weighs_outputs=False)
    tuned = solve(model, effort=effort, samples=SAMPLES).model
    monkeypatch.setattr("awq.quantize.solve.tune.LEARNING_RATE", 0)
    untuned = solve(model, effort=effort, samples=SAMPLES).model
    assert error(tuned, model) < error(untuned, model)
    monkeypatch.setattr("awq.quantize.solve.tune.LEARNING_RATE", 0.5)
    assert_same_weights(solve(model, effort=effort, samples=SAMPLES).model, untuned)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma", "phi3"])
def test_scaling_without_rounding_keeps_the_logits(architecture):
    """That covers grouped-query heads, biases, norms that multiply by 1 + w, and fused layers."""
    model = one_block(architecture)
    result = solve(model, effort=SCALES_ONLY)
    assert not result.blocks[0].weights
    for name in ("input_layernorm", "self_attn.o_proj", "post_attention_layernorm", "mlp.down_proj"):
        old = model.model.layers[0].get_parameter(f"{name}.weight")
        assert relative_error(result.blocks[0].parameters[f"{name}.weight"], old) > 0.02
    assert error(result.model, model) < 1e-5


def test_the_error_figures_are_those_of_the_layers_outputs():
    model, outputs = one_block(), []
    result = solve(model, effort="fast", samples=SAMPLES)
    for each in (model, result.model, rounded_to_nearest(model)):
        layer = each.model.layers[0].self_attn.q_proj
        with layer.register_forward_hook(lambda module, args, output: outputs.append(output)):
            logits(each, torch.cat(SAMPLES))
    measured = [relative_error(output, outputs[0]) for output in outputs[1:]]
    errors = result.blocks[0].errors
    assert errors["self_attn.q_proj"] == pytest.approx(measured, rel=0.1)
    assert errors.keys() == result.blocks[0].weights.keys() and all(ours < plain for ours, plain in errors.values())


def silence_channels(block):
    block.input_layernorm.weight[:40] = 0
    block.mlp.up_proj.weight[::2] = 0


def hush_channels(block):
    block.input_layernorm.weight[:48] *= 1e-5


def silence_everything(block):
    block.input_layernorm.weight.zero_()
    block.mlp.down_proj.weight.zero_()


def shrink_below_fp16(block):
    block.mlp.up_proj.weight[:8] *= 1e-7
    block.self_attn.v_proj.weight[:8] *= 1e-4
    block.self_attn.o_proj.weight[:, :8] *= 1e-4


def add_massive_activations(block):
    block.mlp.up_proj.weight[:2] = block.mlp.up_proj.weight[0] * 1e4
    block.mlp.gate_proj.weight[1] = block.mlp.gate_proj.weight[0]
    block.mlp.down_proj.weight[:, :2] *= 1e-4


extreme_edits = pytest.mark.parametrize(
    "edit", [silence_channels, hush_channels, silence_everything, shrink_below_fp16, add_massive_activations]
)


@pytest.mark.parametrize("effort", ["default", "best"])
@extreme_edits
def test_extreme_channels_do_no_harm(edit, effort, device):
    model = one_block()
    edit(model.model.layers[0])
    assert error(solve(model, device, effort, SAMPLES).model, model) <= error(rounded_to_nearest(model), model)


@extreme_edits
def test_nor_do_they_with_rounded_inputs(edit, device):
    model = one_block()
    edit(model.model.layers[0])
    found = solve(model, device, "best", SAMPLES[:4], scheme="w4a8").model
    assert error(found, model) <= max(error(rounded_to_nearest(model), model), 1e-6)


@pytest.mark.parametrize("effort", EFFORTS)
def test_batches_of_unequal_length_and_very_few_tokens_work(effort):
    model = one_block()
    found = solve(model, effort=effort, samples=[token_ids(2, 5), token_ids(1, 1)]).model
    assert error(found, model) < 1.5 * error(rounded_to_nearest(model), model)


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize(
    ("parameter", "factor", "message"),
    [
        ("mlp.up_proj", 1e8, r"0\.mlp\.up_proj\. Its weights are too large"),
        ("mlp.up_proj", torch.nan, r"0\.mlp\.up_proj\. Its weights are NaN"),
        ("self_attn.k_proj", torch.inf, r"0\.self_attn\.k_proj\. Its weights are NaN or infinite"),
        ("post_attention_layernorm", 1e30, r"0\.mlp\.gate_proj\. Its inputs are NaN or overflow"),
        ("input_layernorm", torch.nan, r"0\.self_attn\.q_proj\. Its inputs are NaN"),
    ],
)
def test_nan_and_overflow_name_the_layer(parameter, factor, message, effort, device):
    def edit(block):
        block.get_parameter(f"{parameter}.weight")[0] *= factor

    with pytest.raises(InputError, match=message):
        solve(one_block(), device, effort, edit=edit)


def test_the_callers_tf32_and_autocast_change_nothing_and_are_restored(device):
    expected = solve(one_block(), device).model
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cpu"):
            found = solve(one_block(), device).model
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_same_weights(found, expected)
