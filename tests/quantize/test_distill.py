import pytest
import torch
from support.checkpoints import contents, load, read_tensors
from support.runs import divergence, quantize_folder
from support.tiny import save_tiny, tiny_model, token_ids

from awq import AutoAWQForCausalLM
from awq.quantize import calibration, distill
from awq.quantize.run import folder_sink


@pytest.fixture(autouse=True)
def short_batches(monkeypatch):
    """Enough steps from little text."""
    monkeypatch.setattr("awq.hf.text.tokens.BATCH_TOKENS", 128)
    monkeypatch.setattr(calibration, "MAX_MULTIPLE", 2)


@pytest.fixture(scope="module")
def original():
    return tiny_model(num_hidden_layers=1, tie_word_embeddings=True)


@pytest.fixture
def run(original, tmp_path, device):
    source = save_tiny(tmp_path / "source", original)
    return lambda name, **options: quantize_folder(source, tmp_path / name, device, 32, "best", **options)


def test_it_lowers_the_kl_by_scales_and_norms_alone_and_the_verdict_knows(run, original, tmp_path, monkeypatch):
    result = run("distilled", bits=2, head_bits=8)
    monkeypatch.setattr(folder_sink, "can_distill", lambda *_: False)
    run("plain", bits=2, head_bits=8)
    ours, plain = (read_tensors(tmp_path / name) for name in ("distilled", "plain"))
    changed = {key for key in plain if not torch.equal(ours[key], plain[key])}
    assert "model.norm.weight" in changed and all(key.endswith(("norm.weight", "proj.weight_scale")) for key in changed)
    models = [load(tmp_path / name) for name in ("distilled", "plain")]
    assert divergence(models[0], original) < divergence(models[1], original)
    held_out = torch.cat(result.samples.held_out)
    assert result.evaluation.kl == pytest.approx(divergence(models[0], original, held_out), rel=0.02)


def test_a_worse_result_is_dropped(run, tmp_path, monkeypatch):
    monkeypatch.setattr(distill, "LEARNING_RATE", 1.0)
    run("wild")
    monkeypatch.setattr(folder_sink, "can_distill", lambda *_: False)
    run("plain")
    assert contents(tmp_path / "wild") == contents(tmp_path / "plain")


def test_the_api_gives_the_same_bytes_with_no_room_to_keep_a_block(run, tmp_path, monkeypatch, device):
    run("command", bits=2)
    monkeypatch.setattr(distill, "MAX_KEPT_SHARE", 0)
    model = AutoAWQForCausalLM.from_pretrained(tmp_path / "source")
    settings = {"max_calib_samples": 32, "max_calib_seq_len": 32, "effort": "best", "device": device}
    model.quantize(None, {"w_bit": 2}, token_ids(64, 32), **settings)
    model.save_quantized(tmp_path / "api")
    assert contents(tmp_path / "api")["model.safetensors"] == contents(tmp_path / "command")["model.safetensors"]
