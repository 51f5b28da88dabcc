import logging

import pytest
import torch
from support.engines import expert_matrices, sparse_blocks
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model, token_ids

from awq import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.errors import InputError
from awq.quantize.report import verdict
from awq.quantize.report.page import render

# The layer to blame, and the factors by which the second block's weights are to grow.
OVERFLOWS = {
    "output": ("self_attn.v_proj", {"input_layernorm": 1e3, "self_attn.v_proj": 1e4, "self_attn.o_proj": 1e-4}),
    "input": ("mlp.down_proj", {"mlp.gate_proj": 2e3, "mlp.up_proj": 2e3, "mlp.down_proj": 1e-4}),
}


def overflowing_model(folder, factors, dtype):
    model = tiny_model().requires_grad_(False)
    for name, factor in factors.items():
        model.model.layers[1].get_submodule(name).weight *= factor
    return save_tiny(folder / "source", model.to(dtype))


def is_finite(checkpoint, dtype):
    model = AutoAWQForCausalLM.from_quantized(checkpoint, torch_dtype=dtype, device_map="cpu")
    return bool(model(token_ids(2, 16)).logits.isfinite().all())


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("where", OVERFLOWS)
def test_a_float16_model_that_overflows_it_is_refused(tmp_path, where, effort, device):
    layer, factors = OVERFLOWS[where]
    with pytest.raises(InputError, match=rf"layers\.1\.{layer}\. Its activations reach .* in bfloat16"):
        quantize_folder(overflowing_model(tmp_path, factors, torch.float16), tmp_path / "out", device, effort=effort)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_any_other_is_kept_with_a_warning_that_is_true(tmp_path, dtype, caplog):
    layer, factors = OVERFLOWS["input"]
    result = quantize_folder(overflowing_model(tmp_path, factors, dtype), tmp_path / "out")
    with caplog.at_level(logging.WARNING, "awq"):
        verdict.announce(result)
    for text in (caplog.text, (tmp_path / "out" / "README.md").read_text("utf-8"), render(result)):
        assert f"float16 overflows, first at model.layers.1.{layer}." in text
    assert is_finite(tmp_path / "out", dtype) and not is_finite(tmp_path / "out", torch.float16)


def test_a_model_within_the_range_gets_no_warning(tmp_path):
    result = quantize_folder(overflowing_model(tmp_path, {}, torch.float16), tmp_path / "out")
    assert verdict.float16_warning(result) is None and is_finite(tmp_path / "out", torch.float16)


def overflowing_experts(folder, dtype):
    model = tiny_model("mixtral", num_local_experts=4).requires_grad_(False)
    for gate, up, down in expert_matrices(sparse_blocks(model)[1]):
        gate.mul_(2e3), up.mul_(2e3), down.mul_(1e-4)
    return save_tiny(folder / str(dtype), model.to(dtype))


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_routed_experts_are_watched_too(tmp_path, effort, device):
    with pytest.raises(InputError, match=r"layers\.1\.\w+\.experts\.0\.(down_proj|w2)\. Its activations reach"):
        quantize_folder(overflowing_experts(tmp_path, torch.float16), tmp_path / "no", device, effort=effort)
    result = quantize_folder(overflowing_experts(tmp_path, torch.float32), tmp_path / "out", device, effort=effort)
    assert ".experts.0." in verdict.float16_warning(result) and not is_finite(tmp_path / "out", torch.float16)


def test_by_default_such_a_model_never_runs_in_float16(tmp_path, device):
    quantize_folder(overflowing_model(tmp_path, OVERFLOWS["input"][1], torch.float32), tmp_path / "out")
    assert Checkpoint(tmp_path / "out").config["awq_overflows_float16"] is True
    model = AutoAWQForCausalLM.from_quantized(tmp_path / "out", device_map=device)
    assert model.dtype is not torch.float16 and model(token_ids(2, 16).to(device)).logits.isfinite().all()
