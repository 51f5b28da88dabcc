import logging

import pytest
import torch
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model, token_ids

from awq import AutoAWQForCausalLM
from awq.errors import InputError
from awq.quantize import verdict
from awq.quantize.report.page import render

# The layer to blame, and the factors by which the second block's weights are to grow.
LOUD = {
    "output": ("self_attn.v_proj", {"input_layernorm": 1e3, "self_attn.v_proj": 1e4, "self_attn.o_proj": 1e-4}),
    "input": ("mlp.down_proj", {"mlp.gate_proj": 2e3, "mlp.up_proj": 2e3, "mlp.down_proj": 1e-4}),
}


def loud_model(folder, factors, dtype):
    model = tiny_model().requires_grad_(False)
    for name, factor in factors.items():
        model.model.layers[1].get_submodule(name).weight *= factor
    return save_tiny(folder / "source", model.to(dtype))


def is_finite(checkpoint, dtype):
    model = AutoAWQForCausalLM.from_quantized(checkpoint, torch_dtype=dtype, device_map="cpu")
    return bool(model(token_ids(2, 16)).logits.isfinite().all())


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("where", LOUD)
def test_a_float16_model_that_overflows_it_is_refused(tmp_path, where, effort, device):
    layer, factors = LOUD[where]
    with pytest.raises(InputError, match=rf"layers\.1\.{layer}\. Its activations reach .* in bfloat16"):
        quantize_folder(loud_model(tmp_path, factors, torch.float16), tmp_path / "out", device, effort=effort)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_any_other_is_kept_with_a_warning_that_is_true(tmp_path, dtype, caplog):
    layer, factors = LOUD["input"]
    summary = quantize_folder(loud_model(tmp_path, factors, dtype), tmp_path / "out")
    with caplog.at_level(logging.WARNING, "awq"):
        verdict.announce(summary)
    for text in (caplog.text, (tmp_path / "out" / "README.md").read_text(), render(summary)):
        assert f"float16 overflows, first at model.layers.1.{layer}." in text
    assert is_finite(tmp_path / "out", dtype) and not is_finite(tmp_path / "out", torch.float16)


def test_a_model_within_the_range_gets_no_warning(tmp_path):
    summary = quantize_folder(loud_model(tmp_path, {}, torch.float16), tmp_path / "out")
    assert verdict.float16_warning(summary) is None and is_finite(tmp_path / "out", torch.float16)
