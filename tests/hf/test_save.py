import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import contents, editing_json, load, quantized_model, read_tensors
from support.tiny import save_tiny, tiny_model, tiny_tokenizer, token_ids
from transformers import AutoTokenizer

from awq import AutoAWQForCausalLM
from awq.checkpoint.output import Output
from awq.checkpoint.writer import DTYPE_NAMES, write_tensors
from awq.errors import CheckpointError, InputError
from awq.modules.quant_linear import QuantLinear


def read_as_the_format_says(qweight, qzeros, scales):
    """[K, N], in NumPy and without our own unpacker."""

    def codes(words):
        result = np.empty((*words.shape, 8), np.float32)
        for nibble, column in enumerate([0, 2, 4, 6, 1, 3, 5, 7]):
            result[..., column] = words.numpy().view(np.uint32) >> (4 * nibble) & 15
        return result.reshape(len(words), -1)

    group = np.arange(len(qweight)) // (len(qweight) // len(scales))
    return torch.from_numpy((codes(qweight) - codes(qzeros)[group]) * scales.numpy()[group])


@pytest.mark.parametrize("group_size", [32, -1])
def test_the_tensors_are_standard_awq_gemm(source, tmp_path, group_size):
    model = quantized_model(source, {"q_group_size": group_size})
    model.save_quantized(tmp_path)
    tensors = read_tensors(tmp_path)
    layers = {name: layer for name, layer in model.model.named_modules() if isinstance(layer, QuantLinear)}
    assert len(layers) == 14
    for name, layer in layers.items():
        packed = [tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")]
        assert [part.dtype for part in packed] == [torch.int32, torch.int32, torch.float16]
        assert len(packed[2]) == (1 if group_size == -1 else layer.in_features // group_size)
        assert torch.equal(read_as_the_format_says(*packed), layer.unpack().dequantize().T)


def test_the_config_is_the_sources_with_the_settings_added(source, quantized):
    config = json.loads((quantized / "config.json").read_text())
    assert config.pop("quantization_config") == {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 64,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": ["lm_head"],
    }
    assert config == json.loads((source / "config.json").read_text())
    assert AutoTokenizer.from_pretrained(quantized)("café").input_ids == tiny_tokenizer()("café").input_ids
    assert len({path.stat().st_mode for path in quantized.iterdir()}) == 1


def test_edits_to_the_configs_and_the_tokenizer_are_saved(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    with editing_json(folder / "generation_config.json") as generation:
        generation.update(eos_token_id=[2, 5], temperature=0.6)  # transformers refuses to save this without do_sample
    model, tokenizer = AutoAWQForCausalLM.from_pretrained(folder), tiny_tokenizer()
    model.config.max_position_embeddings, tokenizer.chat_template = 96, "{{ messages[0].content }}"
    model.quantize(tokenizer, calib_data=token_ids(1, 16), device="cpu")
    model.save_quantized(tmp_path / "out")
    loaded = load(tmp_path / "out")
    generation = loaded.model.generation_config
    assert (generation.eos_token_id, generation.temperature, bool(generation.do_sample)) == ([2, 5], 0.6, False)
    assert loaded.config.max_position_embeddings == 96
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template


def test_loading_and_saving_again_gives_the_same_weights(quantized, tmp_path, device):
    load(quantized, device, torch.float32).save_quantized(tmp_path / "a" / "b")
    assert contents(tmp_path / "a" / "b")["model.safetensors"] == contents(quantized)["model.safetensors"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tied", [False, True])
def test_a_model_that_a_cpu_widened_is_saved_in_its_own_type_unless_that_loses_a_change(tmp_path, dtype, tied):
    source = save_tiny(tmp_path / "source", tiny_model(tie_word_embeddings=tied).to(dtype))
    quantized_model(source).save_quantized(tmp_path / "first")
    model = AutoAWQForCausalLM.from_quantized(tmp_path / "first", device_map="cpu")
    model.save_quantized(tmp_path / "same")
    for name in ("model.safetensors", "config.json"):
        assert contents(tmp_path / "same")[name] == contents(tmp_path / "first")[name]

    norm = model.model.model.norm.weight.add_(1e-5)
    model.save_quantized(tmp_path / "changed")
    assert torch.equal(read_tensors(tmp_path / "changed")["model.norm.weight"], norm)


def test_an_existing_checkpoint_is_kept_unless_asked(checkpoint):
    before = contents(checkpoint.parent)
    with pytest.raises(CheckpointError, match="--overwrite"):
        load(checkpoint).save_quantized(checkpoint, shard_size="40KB")
    assert contents(checkpoint.parent) == before


def test_overwriting_drops_the_old_weights_and_keeps_the_users_files(checkpoint, source):
    (checkpoint / "notes.md").write_text("mine")
    shutil.copytree(source, checkpoint / "original")
    load(checkpoint).save_quantized(checkpoint, shard_size="40KB", overwrite=True)
    assert not (checkpoint / "model.safetensors").exists()
    assert (checkpoint / "notes.md").read_text() == "mine"
    assert contents(checkpoint / "original") == contents(source)
    assert list(checkpoint.parent.iterdir()) == [checkpoint]
    assert load(checkpoint).config.model_type == "llama"


@pytest.mark.parametrize("target", ["source", "documents", "documents/thesis.txt", "documents/thesis.txt/out", "."])
def test_nothing_but_a_quantized_model_is_ever_overwritten(source, quantized, tmp_path, target):
    shutil.copytree(source, tmp_path / "source")
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents" / "thesis.txt").write_text("years of work")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=r"won't overwrite|is a file|Can't write"):
        load(quantized).save_quantized(tmp_path / target, overwrite=True)
    assert contents(tmp_path) == before


def test_the_working_directory_is_not_swapped_away(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="working directory"):
        Output(".", overwrite=True)


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
def test_a_link_is_written_through(checkpoint, tmp_path):
    (tmp_path / "link").symlink_to(checkpoint)
    load(checkpoint).save_quantized(tmp_path / "link", shard_size="40KB", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert (checkpoint / "model.safetensors.index.json").is_file()


def test_a_folder_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(CheckpointError, match="already exists"), Output(tmp_path / "out", overwrite=False).staged():
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "theirs").write_text("")
    assert list(contents(tmp_path)) == ["out", str(Path("out/theirs"))]


def test_a_tokenizer_that_was_saved_first_is_kept(quantized, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "mine"
    tokenizer.save_pretrained(tmp_path)
    load(quantized).save_quantized(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == "mine" and load(tmp_path)


def test_shards_hold_every_kind_of_tensor_as_the_safetensors_library_reads_it(tmp_path):
    tensors = {str(dtype): torch.arange(15).view(3, 5).T.to(dtype) for dtype in DTYPE_NAMES}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "strided": torch.arange(4.0)[::4]}
    assert write_tensors(tmp_path, iter(tensors.items()), 200) == sum(
        path.stat().st_size for path in tmp_path.glob("*.safetensors")
    )
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) == len(list(tmp_path.iterdir())) - 1 > 2
    torch.testing.assert_close(
        {name: load_file(tmp_path / files[name])[name] for name in files}, tensors, rtol=0, atol=0
    )


@pytest.mark.parametrize("renames", range(12))
def test_ctrl_c_while_swapping_brings_the_old_checkpoint_back(checkpoint, monkeypatch, renames):
    model, before, rename = load(checkpoint), contents(checkpoint.parent), Path.rename
    calls = []

    def interrupted(path, target):
        calls.append(path)
        if len(calls) == renames + 1:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.save_quantized(checkpoint, shard_size="40KB", overwrite=True)
    assert contents(checkpoint.parent) == before


@pytest.mark.parametrize("size", ["big", "0", -5, "5XB"])
def test_a_bad_shard_size_is_refused(quantized, tmp_path, size):
    with pytest.raises(InputError, match="shard_size"):
        load(quantized).save_quantized(tmp_path / "out", shard_size=size)
