"""An adapter in a model's folder is part of the model, as it is for transformers."""

import shutil

import pytest
import torch
from support.checkpoints import editing_json, load, logits, relative_error
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model

from awq import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.cli import main
from awq.errors import CheckpointError
from awq.hf import adapter
from awq.quantize.run.journal import source_digest

peft = pytest.importorskip("peft")


def tune(folder, model, **settings):
    """Puts an adapter in the folder, and returns the tuned model's logits."""
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **settings})).eval()
    with torch.no_grad():
        for parameter in (parameter for parameter in tuned.parameters() if parameter.requires_grad):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    tuned.save_pretrained(folder.with_name("adapter"))
    for path in folder.with_name("adapter").glob("adapter_*"):
        shutil.copy(path, folder)
    return logits(tuned)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 3}}),
        ("llama", {"target_modules": ["embed_tokens", "down_proj"], "use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
        ("gpt_neox", {"target_modules": ["dense"], "lora_bias": True}),
    ],
)
def test_it_is_merged_as_peft_runs_it(tmp_path, model_type, settings):
    source = save_tiny(tmp_path / "source", model := tiny_model(model_type))
    base, tuned = logits(model), tune(source, model, **settings)
    assert relative_error(base, tuned) > 0.05
    assert relative_error(logits(AutoAWQForCausalLM.from_pretrained(source)), tuned) < 1e-5


def test_the_tuned_model_is_quantized_and_the_adapter_not_applied_twice(tmp_path):
    source = save_tiny(tmp_path / "source", model := tiny_model())
    before, base, tuned = (
        source_digest(Checkpoint(source)),
        logits(model),
        tune(source, model, target_modules="all-linear"),
    )
    quantize_folder(source, tmp_path / "out")
    found = logits(load(tmp_path / "out"))
    assert relative_error(found, tuned) < relative_error(found, base) / 3
    assert not any((tmp_path / "out").glob("adapter*")) and "merged" in (tmp_path / "out" / "README.md").read_text(
        "utf-8"
    )
    assert source_digest(Checkpoint(source)) != before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"lora_alpha": "much"}, "no usable alpha"),
    ],
)
def test_what_cannot_be_merged_is_refused(tmp_path, change, message):
    tune(source := save_tiny(tmp_path / "source"), tiny_model())
    with editing_json(source / "adapter_config.json") as config:
        config.update(change)
    with pytest.raises(CheckpointError, match=message):
        quantize_folder(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("stored", "tuned", "message"),
    [
        ({"tie_word_embeddings": True}, {}, "is tied"),
        ({}, {"hidden_size": 32}, "don't fit"),
        ({}, {"num_hidden_layers": 3}, "doesn't store"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, stored, tuned, message):
    source = save_tiny(tmp_path / "source", tiny_model(**stored))
    tune(source, tiny_model(**tuned), target_modules=["lm_head", "q_proj"])
    with pytest.raises(CheckpointError, match=message):
        AutoAWQForCausalLM.from_pretrained(source)


def test_beside_quantized_weights_it_runs_and_is_converted_along(checkpoint, tmp_path, monkeypatch):
    tuned = tune(checkpoint, load(checkpoint).model)
    assert main(["convert", str(checkpoint), str(tmp_path / "other"), "--format", "compressed-tensors"]) == 0
    for folder in (checkpoint, tmp_path / "other"):
        model = load(folder)
        assert relative_error(logits(model), tuned) < 1e-5
    with pytest.raises(CheckpointError, match="has an adapter"):
        model.save_quantized(tmp_path / "again")
    monkeypatch.setattr(adapter, "is_peft_available", lambda: False)
    with pytest.raises(CheckpointError, match="pip install peft"):
        load(checkpoint)
