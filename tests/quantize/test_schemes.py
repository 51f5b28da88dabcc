"""Quantizing to W4A8 and W4A4, from a folder to a model on the integer kernels."""

import logging

import pytest
import torch
from support.architectures import DENSE, VISION_LANGUAGE, build
from support.checkpoints import load
from support.results import PLAIN_ROUNDING, made_up
from support.runs import divergence, quantize_folder, rounded_to_nearest
from support.tiny import save_tiny, tiny_model, token_ids
from support.transformed import both_schemes

from awq import AutoAWQForCausalLM
from awq.cli import main
from awq.errors import InputError
from awq.formats.transformed import INPUT_BITS
from awq.quant.choices import W4A4, W4A8, W4A16
from awq.quantize.options import Options
from awq.quantize.planner import make_plan
from awq.quantize.report import verdict

SMALL = {"calib_data": token_ids(64, 32), "max_calib_samples": 4, "max_calib_seq_len": 32}


@pytest.mark.parametrize("architecture", [*DENSE, *VISION_LANGUAGE])
def test_every_dense_architecture_runs_as_its_verdict_says(architecture, tmp_path):
    original = build(architecture)
    result = quantize_folder(save_tiny(tmp_path / "source", original), tmp_path / "out", samples=8, scheme=W4A8)
    model, held_out = load(tmp_path / "out"), torch.cat(result.samples.held_out)
    assert not result.skipped
    assert result.evaluation.kl == pytest.approx(divergence(model, original, held_out), rel=0.05)
    assert divergence(model, original) < divergence(rounded_to_nearest(original), original)


@both_schemes
def test_the_command_and_the_api_write_the_same_model_of_the_planned_size(scheme, tmp_path, device):
    source = save_tiny(tmp_path / "source", build("qwen2").bfloat16())
    result = quantize_folder(source, tmp_path / "command", device, samples=4, effort="default", scheme=scheme)
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.quantize(**SMALL, scheme=scheme, device=device)
    model.save_quantized(tmp_path / "api")
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "api" / file).read_bytes() == (tmp_path / "command" / file).read_bytes()
    assert result.quantized_bytes == (tmp_path / "api" / "model.safetensors").stat().st_size
    plan = make_plan(build("qwen2").bfloat16(), Options(scheme))
    assert result.quantized_bytes <= plan.quantized_bytes() <= 1.03 * result.quantized_bytes
    assert f"inputs to {INPUT_BITS[scheme]} bits" in (tmp_path / "api" / "README.md").read_text(encoding="utf-8")


def test_a_layer_that_has_no_transform_is_skipped(tmp_path):
    original = tiny_model(intermediate_size=136)
    result = quantize_folder(save_tiny(tmp_path / "source", original), tmp_path / "out", scheme=W4A8)
    assert list(result.skipped) == ["model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]
    assert all("no transform of 136 inputs" in reason for reason in result.skipped.values())
    held_out = torch.cat(result.samples.held_out)
    assert result.evaluation.kl == pytest.approx(divergence(load(tmp_path / "out"), original, held_out), rel=0.05)


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("mixtral", [], "doesn't take a mixture of experts"),
        ("llama", ["--group-size", "64"], "one scale per channel"),
        ("llama", ["--format", "compressed-tensors"], "format of its own"),
    ],
)
def test_the_command_refuses_what_doesnt_go_with_a_scheme(architecture, options, message, tmp_path, capsys):
    source = save_tiny(tmp_path / "source", build(architecture))
    assert main(["quantize", str(source), str(tmp_path / "out"), "--scheme", W4A8, *options]) == 1
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == [source]


def test_a_model_for_export_cant_hold_transforms(source):
    with pytest.raises(InputError, match="needs transforms as it runs"):
        AutoAWQForCausalLM.from_pretrained(source).quantize(**SMALL, scheme=W4A4, export_compatible=True)


@pytest.mark.parametrize(("scheme", "advice"), [(W4A16, "a smaller group size"), (W4A4, "a scheme with more bits")])
def test_a_poor_verdict_advises_what_the_scheme_allows(scheme, advice, caplog):
    with caplog.at_level(logging.WARNING, "awq"):
        verdict.announce(made_up(evaluation=PLAIN_ROUNDING, scheme=scheme))
    assert advice in caplog.text
