"""Experts that transformers holds or calls otherwise than Mixtral's."""

import copy
import pickle

import pytest
import torch
import transformers
from support.architectures import UNUSUAL_MIXTURES
from support.checkpoints import load, logits, read_tensors, relative_error
from support.runs import divergence, quantize_folder, rounded_to_nearest
from support.tiny import save_tiny, tiny_model, token_ids

from awq import AutoAWQForCausalLM
from awq.cli import main
from awq.hf.experts import find_experts
from awq.quant.choices import AWQ, COMPRESSED_TENSORS, DENSE
from awq.quantize.trace.blocks import find_blocks
from awq.quantize.trace.structure import probing_copy

pytestmark = pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 calls these experts otherwise")
FIRST_RELEASES = {"aria_text": "5.18", "ergo": "5.25"}  # of transformers, to hold these experts as awq takes them


def build(family):
    pytest.importorskip("transformers", minversion=FIRST_RELEASES.get(family))
    return tiny_model(family, **copy.deepcopy(UNUSUAL_MIXTURES[family]))


@pytest.mark.parametrize("family", UNUSUAL_MIXTURES)
def test_experts_that_run_one_at_a_time_give_the_models_own_logits(family):
    model = build(family)
    expected = logits(model)
    assert any(map(find_experts, find_blocks(model).values()))
    for name, block in find_blocks(model).items():
        model.set_submodule(name, probing_copy(block, torch.device("cpu")))
    assert relative_error(logits(model), expected) < 1e-5


@pytest.mark.parametrize("family", UNUSUAL_MIXTURES)
def test_they_are_quantized_saved_and_loaded(family, tmp_path, device):
    original = build(family)
    source, out = save_tiny(tmp_path / "source", original), tmp_path / "out"
    result = quantize_folder(source, out, device, samples=32)
    stored = {name: tensor for name, tensor in read_tensors(out).items() if ".experts." in name}
    kinds = {name.rpartition(".")[2] for name in stored}
    assert kinds == {"qweight", "qzeros", "scales", *["bias"] * (family == "gpt_oss")}

    model = load(out, device, torch.float32 if device == "cpu" else None)
    assert divergence(model, original) < divergence(rounded_to_nearest(original), original)
    model.save_quantized(tmp_path / "again")
    assert read_tensors(tmp_path / "again").keys() == read_tensors(out).keys()
    if device == "cpu":
        held_out = torch.cat(result.samples.held_out)
        assert result.evaluation.kl == pytest.approx(divergence(model, original, held_out), rel=0.02)
        assert torch.equal(logits(pickle.loads(pickle.dumps(model.model))), logits(model))


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h", "ergo"])
def test_a_budget_takes_gradients_through_them(family, tmp_path):
    original = build(family)
    model = AutoAWQForCausalLM.from_pretrained(save_tiny(tmp_path / "source", original))
    model.quantize(calib_data=token_ids(16, 32).tolist(), max_calib_seq_len=32, size="9bpw", device="cpu")
    model.save_quantized(tmp_path / "out")
    assert (tmp_path / "out" / "model.safetensors").stat().st_size <= original.num_parameters() * 9 / 8
    assert torch.equal(logits(load(tmp_path / "out")), logits(model))
    assert divergence(model, original) < divergence(rounded_to_nearest(original), original)


@pytest.mark.parametrize("family", UNUSUAL_MIXTURES)
def test_they_are_converted_without_loss(family, tmp_path):
    source = save_tiny(tmp_path / "source", build(family))
    quantize_folder(source, tmp_path / "awq", effort="fast")
    for origin, out, format in [("awq", "other", COMPRESSED_TENSORS), ("other", "back", AWQ), ("awq", "dense", DENSE)]:
        assert main(["convert", str(tmp_path / origin), str(tmp_path / out), "--format", format]) == 0
    torch.testing.assert_close(read_tensors(tmp_path / "back"), read_tensors(tmp_path / "awq"), rtol=0, atol=0)
    if family != "ergo":  # whose shared experts are stored transposed, and come back as transformers holds them
        assert read_tensors(tmp_path / "dense").keys() == read_tensors(source).keys()
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", dtype=torch.float32)
    assert relative_error(logits(dense), logits(load(tmp_path / "other"))) < 0.02
