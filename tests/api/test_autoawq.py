"""What scripts that were written for AutoAWQ do."""

import inspect
import json
import shutil

import huggingface_hub
import pytest
import torch
from support.checkpoints import editing_json, load, logits, read_tensors, relative_error
from support.tiny import prose, tiny_model, tiny_tokenizer, token_ids
from transformers import TextStreamer

from awq import AutoAWQForCausalLM
from awq.cli import main
from awq.errors import CheckpointError
from awq.utils.utils import get_best_device

SETTINGS = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
SIGNATURES = {
    "from_pretrained": "model_path torch_dtype trust_remote_code safetensors device_map download_kwargs "
    "low_cpu_mem_usage use_cache",
    "quantize": "self tokenizer quant_config calib_data split text_column duo_scaling export_compatible apply_clip "
    "n_parallel_calib_samples max_calib_samples max_calib_seq_len max_chunk_memory quantizer_cls",
    "save_quantized": "self save_dir safetensors shard_size",
    "from_quantized": "quant_path quant_filename max_seq_len trust_remote_code fuse_layers use_exllama use_exllama_v2 "
    "use_ipex batch_size safetensors device_map max_memory offload_folder download_kwargs",
}
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def needless(caplog):
    """The arguments that were said to have no effect, since the last look."""

    def names():
        found = sorted(message.split("`")[1] for message in caplog.messages if " no effect: " in message)
        caplog.clear()
        return found

    return names


@pytest.mark.parametrize("method", SIGNATURES)
def test_positional_arguments_are_autoawqs(method):
    parameters = inspect.signature(getattr(AutoAWQForCausalLM, method)).parameters.values()
    assert [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD] == SIGNATURES[method].split()


def test_quantizing_with_every_argument(source, tmp_path, needless):
    rows, tokenizer = tmp_path / "rows.jsonl", tiny_tokenizer()
    rows.write_text("\n".join(json.dumps({"id": "x", "body": prose(seed, 40)}) for seed in range(4)))
    plain = AutoAWQForCausalLM.from_pretrained(source)
    plain.quantize(tokenizer, SETTINGS, str(rows), text_column="body", max_calib_samples=4, max_calib_seq_len=32)
    plain.save_quantized(f"{tmp_path}/plain/")
    assert needless() == []

    model = AutoAWQForCausalLM.from_pretrained(source, "auto", True, True, "cpu", {}, True, False)
    assert needless() == ["low_cpu_mem_usage", "safetensors", "use_cache"]
    settings = SETTINGS | {"version": "Marlin", "zero_point": False}
    model.quantize(tokenizer, settings, str(rows), "train", "body", False, False, False, 1, 4, 32, 2**20)
    said = ["apply_clip", "duo_scaling", "max_chunk_memory", "n_parallel_calib_samples", "version", "zero_point"]
    assert needless() == said
    tokenizer.save_pretrained(tmp_path / "out")
    model.save_quantized(str(tmp_path / "out"), False, "100KB")
    assert needless() == ["safetensors"]
    assert (tmp_path / "out" / "model.safetensors.index.json").is_file() and load(tmp_path / "out").config.use_cache
    assert torch.equal(logits(load(tmp_path / "out")), logits(load(tmp_path / "plain")))


def test_streaming_with_every_argument(checkpoint, tmp_path, needless, capsys):
    tokenizer, prompt = tiny_tokenizer(), token_ids(1, 5).to(get_best_device())
    expected = load(checkpoint, "auto", torch.float16).generate(prompt, max_new_tokens=20)
    weights = (checkpoint / "model.safetensors").rename(checkpoint / "awq_model_w4_g128.safetensors")

    positional = (weights.name, 8, True, True, True, True, True, 2, False, "balanced", None, tmp_path, None)
    named = {"torch_dtype": torch.float16, "low_cpu_mem_usage": True, "max_new_tokens": 4, "attention_dropout": 0.25}
    model = AutoAWQForCausalLM.from_quantized(str(checkpoint), *positional, **named)
    assert " ".join(needless()) == (
        "batch_size low_cpu_mem_usage max_new_tokens max_seq_len offload_folder safetensors "
        "use_exllama use_exllama_v2 use_ipex"
    )
    assert (model.model.dtype, model.config.attention_dropout) == (torch.float16, 0.25)
    capsys.readouterr()
    found = model.generate(prompt, streamer=TextStreamer(tokenizer, skip_prompt=True), max_seq_len=25)
    assert torch.equal(found, expected)
    assert capsys.readouterr().out == tokenizer.decode(expected[0, 5:]) + "\n"


def test_download_options_reach_the_hub(quantized, monkeypatch):
    calls = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **hub: calls.append(hub) or quantized)
    AutoAWQForCausalLM.from_quantized("owner/name", download_kwargs={"revision": "v2"}, cache_dir="elsewhere")
    assert (calls[0]["revision"], calls[0]["cache_dir"]) == ("v2", "elsewhere")


def test_export_compatible_saves_scaled_weights_and_pack_rounds_them(source, tmp_path, needless, device):
    model, out, original = AutoAWQForCausalLM.from_pretrained(source), tmp_path / "out", logits(tiny_model())
    samples = iter(token_ids(16, 64).tolist())  # it can be read only once
    model.quantize(tiny_tokenizer(), SETTINGS | {"w_bit": 6}, samples, export_compatible=True, device=device)
    assert needless() == ["w_bit"]
    model.save_quantized(out)
    exported, stored = read_tensors(out), read_tensors(source)
    norm = "model.layers.0.input_layernorm.weight"
    assert exported.keys() == stored.keys() and relative_error(exported[norm], stored[norm]) > 0.05
    assert relative_error(logits(AutoAWQForCausalLM.from_pretrained(out)), original) < 1e-3

    model.pack()
    model.save_quantized(out)
    assert 1e-2 < relative_error(logits(load(out)), original) < 0.4
    with pytest.raises(CheckpointError, match="already exists"):
        model.save_quantized(out)
    model.pack()
    assert needless() == ["pack"]


def test_a_models_own_code_runs_only_when_trusted(source, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, out = shutil.copytree(source, tmp_path / "own"), tmp_path / "out"
    (folder / "own.py").write_text(OWN_CODE)
    with editing_json(folder / "config.json") as config:
        config.update(
            model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        )
    with pytest.raises(CheckpointError, match="trust_remote_code=True"):
        AutoAWQForCausalLM.from_pretrained(folder)
    assert not (tmp_path / "modules").exists()

    model = AutoAWQForCausalLM.from_pretrained(folder, trust_remote_code=True)
    model.quantize(calib_data=[prose(0)], effort="fast")
    model.save_quantized(out)
    with pytest.raises(CheckpointError, match="trust_remote_code=True"):
        load(out)
    loaded = AutoAWQForCausalLM.from_quantized(out, trust_remote_code=True, device_map="cpu")
    assert type(loaded.model).__name__ == "OwnModel" and torch.equal(logits(loaded), logits(model))

    (text := tmp_path / "text.txt").write_bytes(prose(0).encode())
    for command in (
        ["quantize", folder, tmp_path / "again", "--calib", text, "--samples", 2, "--seq-len", 32, "--effort", "fast"],
        ["generate", out, "--prompt", "a", "--max-new-tokens", 2],
        ["eval", out, "--reference", folder, "--text", text, "--samples", 1, "--seq-len", 32],
        ["convert", out, tmp_path / "dense", "--format", "dense"],
    ):
        assert [main([*map(str, command), *flag]) for flag in ([], ["--trust-remote-code"])] == [1, 0]


def test_a_model_that_device_map_has_split_is_quantized_as_a_whole_one(source, device):
    places = {"": device, "model.layers.0": "disk"}
    models = [AutoAWQForCausalLM.from_pretrained(source, device_map=each) for each in (places, None)]
    for model in models:
        model.quantize(calib_data=token_ids(4, 32), effort="fast", device=device)
    assert torch.equal(*map(logits, models))
