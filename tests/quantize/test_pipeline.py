import copy
import gc
import weakref

import pytest
import torch
from support.checkpoints import logits, quantized_model, read_tensors, relative_error
from support.tiny import tiny_model, token_ids
from torch import nn

from awq import AutoAWQForCausalLM
from awq.config import QuantConfig
from awq.errors import InputError
from awq.models.blocks import BlockChain
from awq.models.tree import working_copy
from awq.quantize import pipeline


def quantize(model, device="cpu", samples=None, **settings):
    config = pipeline.plan(model, QuantConfig(**settings))
    pipeline.quantize_blocks(BlockChain(model), config, samples or [token_ids(32, 64)], torch.device(device))
    return model


def rounded_to_nearest(model):
    for layer in model.model.layers.modules():
        if isinstance(layer, nn.Linear):
            groups = layer.weight.data.view(-1, 64)
            low, high = groups.aminmax(dim=1, keepdim=True)
            step = (high - low).clamp(min=1e-9) / 15
            groups.copy_(((groups - low) / step).round() * step + low)
    return model


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3", "gemma", "phi3"])
def test_each_family_loses_less_than_by_rounding_to_nearest(architecture, device):
    expected = logits(tiny_model(architecture))
    plain = relative_error(logits(rounded_to_nearest(tiny_model(architecture))), expected)
    assert relative_error(logits(quantize(tiny_model(architecture), device)), expected) < 0.85 * plain


def test_aiming_at_the_original_outputs_undoes_earlier_errors(monkeypatch):
    expected, samples = logits(tiny_model()), [token_ids(128, 32)]
    aimed = relative_error(logits(quantize(tiny_model(), samples=samples)), expected)
    monkeypatch.setattr("awq.quantize.block._correction", lambda *_: 0)
    assert aimed < relative_error(logits(quantize(tiny_model(), samples=samples)), expected)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_stored_model_is_the_one_that_was_calibrated(architecture, dtype, monkeypatch):
    """Folded norms, biases and scales are rounded for storage before later layers are fitted to them."""
    streams, run = [], pipeline.BlockQuantizer.run
    monkeypatch.setattr(pipeline.BlockQuantizer, "run", lambda *args: (run(*args), streams.append(args[2][0])))
    model, input_ids = working_copy(tiny_model(architecture), torch.device("cpu"), dtype), token_ids(8, 32)
    hidden, calls = BlockChain(model).record(input_ids)
    quantize(model, samples=[input_ids])
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    hidden = hidden.float()
    for block, call in zip(model.model.layers.float(), calls, strict=True):
        hidden = call.to(hidden.device)(block, hidden)
    assert relative_error(hidden, streams[-1].quantized) < 1e-5


def silence_channels(block):
    block.input_layernorm.weight[:40] = 0
    block.mlp.up_proj.weight[::2] = 0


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


@pytest.mark.parametrize("edit", [silence_channels, silence_everything, shrink_below_fp16, add_massive_activations])
def test_extreme_channels_do_no_harm(edit, device):
    model = tiny_model().requires_grad_(False)
    edit(model.model.layers[0])
    expected = logits(model)
    plain = relative_error(logits(rounded_to_nearest(copy.deepcopy(model))), expected)
    assert relative_error(logits(quantize(model, device)), expected) < plain


def test_batches_of_unequal_length_and_very_few_tokens_work():
    model = quantize(tiny_model(), samples=[token_ids(2, 5), token_ids(1, 1)])
    assert relative_error(logits(model), logits(tiny_model())) < 0.6


@pytest.mark.parametrize(
    ("factor", "message"), [(1e8, r"1\.mlp\.gate_proj\. Its weights"), (torch.nan, r"1\.mlp\.gate_proj\. Its")]
)
def test_overflow_names_the_layer_and_leaves_the_model_as_it_was(factor, message):
    model = tiny_model().requires_grad_(False)
    model.model.layers[1].mlp.gate_proj.weight[0] *= factor
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(InputError, match=message):
        quantize(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def test_memory_does_not_grow_with_the_blocks(monkeypatch):
    copies, alive = [], []

    def counting_copy(*args):
        alive.append(sum(earlier() is not None for earlier in copies))
        block = working_copy(*args)
        copies.append(weakref.ref(block))
        return block

    monkeypatch.setattr(pipeline, "working_copy", counting_copy)
    gc.disable()  # a reference cycle would hold GPU memory until the collector happens to run
    try:
        quantize(tiny_model(num_hidden_layers=3), samples=[token_ids(1, 8)])
    finally:
        gc.enable()
    assert alive == [0, 0, 0]


@pytest.mark.parametrize(("hidden", "inner", "size"), [(128, 256, 128), (128, 192, 64), (96, 128, 32)])
def test_the_default_group_size_is_the_largest_that_fits(hidden, inner, size):
    model = tiny_model(hidden_size=hidden, intermediate_size=inner, head_dim=32)
    assert pipeline.plan(model, QuantConfig()).group_size == size


@pytest.mark.parametrize(
    ("inner", "config", "message"),
    [
        (128, QuantConfig(128), "128 doesn't divide the 64 inputs of model.layers.0.self_attn.q_proj.*64, 32, or -1"),
        (72, QuantConfig(), "72 inputs of model.layers.0.mlp.down_proj. Use a group size of -1"),
        (100, QuantConfig(-1), "multiple of 8 outputs"),
        (128, QuantConfig(None, ("gate",)), "'gate', which names no module"),
        (128, QuantConfig(None, ("layers",)), "no layer to quantize"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(inner, config, message):
    with pytest.raises(InputError, match=message):
        pipeline.plan(tiny_model(intermediate_size=inner), config)


def test_a_skip_list_matches_whole_parts_of_names():
    skipped = pipeline.plan(tiny_model(num_hidden_layers=11), QuantConfig(None, ("layers.1", "lm_head")))
    assert len(skipped.modules_to_not_convert) == 7
    assert all(name.startswith("model.layers.1.") for name in skipped.modules_to_not_convert)


def test_skipped_layers_are_saved_untouched(source, tmp_path):
    model = quantized_model(source, {"modules_to_not_convert": ["k_proj", "layers.0.mlp.up_proj"]})
    model.save_quantized(tmp_path)
    original, saved = read_tensors(source), read_tensors(tmp_path)
    whole = sorted(name for name in saved if name.endswith("_proj.weight"))
    assert len(whole) == 3 and all(torch.equal(saved[name], original[name]) for name in whole)
    assert sorted(f"{name}.weight" for name in model._quant_config.modules_to_not_convert) == whole
    assert relative_error(logits(AutoAWQForCausalLM.from_quantized(tmp_path)), logits(tiny_model())) < 0.4


def test_the_predicted_size_is_the_saved_size(quantized):
    predicted = pipeline.checkpoint_size(tiny_model(), QuantConfig(64))
    assert predicted == sum(tensor.nbytes for tensor in read_tensors(quantized).values())


def test_the_callers_tf32_and_autocast_change_nothing_and_are_restored(device):
    expected = quantize(tiny_model(num_hidden_layers=1), device).state_dict()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cpu"):
            found = quantize(tiny_model(num_hidden_layers=1), device).state_dict()
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
