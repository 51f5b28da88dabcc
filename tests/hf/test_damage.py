"""Seeded fuzzing: whatever is done to a checkpoint's files, it loads with the same weights or is refused."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import editing_json, editing_tensors, logits, read_tensors, reads_pickles
from support.foreign import twins

from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.tensors import list_tensors
from awq.errors import CheckpointError
from awq.formats import COMPRESSED, GEMM, GEMV, GEMV_FAST
from awq.hf.load import load_model
from awq.quant.choices import W4A4, W4A8

LAYER = "model.layers.1.mlp.down_proj"
INDEX = "model.safetensors.index.json"
VALUES = [None, True, False, 0, -1, 3, 2**70, 0.5, float("nan"), "", "..", "4", "\0", "\ud800", [], [[]], {}, {"": 1}]


def load(folder):
    return load_model(Checkpoint(folder), "cpu", "fastest")


def mutated(content, rng):
    """A copy with one value, at any depth, dropped or replaced."""
    if not isinstance(content, dict | list) or not content or rng.random() < 0.1:
        return rng.choice(VALUES)
    content = content.copy()
    key = rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
    if rng.random() < 0.15:
        del content[key]
    else:
        content[key] = mutated(content[key], rng)
    return content


def outcomes(folder, changes, same_logits=True):
    """How often the checkpoint loaded and how often it was refused, after each of the changes."""
    expected, loaded, refused = logits(load(folder)), 0, 0
    for change in changes:
        try:
            model = load(folder)
        except CheckpointError:
            refused += 1
            continue
        loaded += 1
        assert not any(tensor.is_meta for tensor in model.parameters()), change
        assert not same_logits or torch.equal(logits(model), expected), change
    return loaded, refused


def json_changes(path, count, section=None):
    original, rng = json.loads(path.read_bytes()), random.Random(0)
    for _ in range(count):
        content = original | {section: mutated(original[section], rng)} if section else mutated(original, rng)
        path.write_text(json.dumps(content))
        yield content


@pytest.mark.parametrize("format", [GEMM, COMPRESSED, W4A8])
def test_fuzzed_settings(tmp_path, format):
    folder, _ = twins(tmp_path, format=format)
    assert min(outcomes(folder, json_changes(folder / "config.json", 40, "quantization_config"))) > 0


def test_a_fuzzed_config(tmp_path):
    folder, _ = twins(tmp_path)
    assert min(outcomes(folder, json_changes(folder / "config.json", 40), same_logits=False)) > 0


def test_a_fuzzed_index(tmp_path):
    folder, _ = twins(tmp_path)
    tensors = read_tensors(folder)
    (folder / "model.safetensors").unlink()
    shards = {key: f"{number % 3}.safetensors" for number, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({key: tensors[key] for key in tensors if shards[key] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": shards}))
    assert min(outcomes(folder, json_changes(folder / INDEX, 25))) > 0


@pytest.mark.parametrize("format", [GEMM, W4A4])
def test_a_fuzzed_header(tmp_path, format):
    path = twins(tmp_path, format=format)[0] / "model.safetensors"
    data, rng = path.read_bytes(), random.Random(0)
    end = 8 + int.from_bytes(data[:8], "little")

    def changes():
        for _ in range(60):
            header = json.dumps(mutated(json.loads(data[8:end]), rng)).encode()
            path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
            yield header
        for size in (0, 7, 8, end - 1, end, len(data) - 1, len(data) + 1):
            path.write_bytes((data + b"\0")[:size])
            yield size

    assert outcomes(path.parent, changes())[1] > 60


def test_fuzzed_transforms(tmp_path):
    folder, _ = twins(tmp_path, format=W4A4)
    whole, rng = read_tensors(folder), random.Random(0)
    keys = sorted(key for key in whole if ".transform_" in key)

    def changes():
        for key in rng.choices(keys, k=30):
            shape = rng.choice([whole[key].shape, rng.choices([0, 1, 2, 4, 8, 16, 300], k=rng.randrange(3))])
            value = rng.choice([0.5, 1.0, 0.0, -2.0, 1e9, torch.inf, torch.nan])
            dtype = rng.choice([whole[key].dtype] * 3 + [torch.float64])
            save_file(whole | {key: torch.full(shape, value, dtype=dtype)}, folder / "model.safetensors")
            yield key, shape, value, dtype

    assert min(outcomes(folder, changes(), same_logits=False)) > 0


@pytest.mark.parametrize("format", [GEMV, GEMV_FAST, COMPRESSED, W4A8])
def test_each_part_of_a_layer_must_be_there_and_fit(tmp_path, format):
    folder, _ = twins(tmp_path, format=format, ordered=format == COMPRESSED)
    whole = read_tensors(folder)
    for key in (key for key in whole if key.startswith(LAYER)):
        for damaged in ({}, {key: whole[key][1:]}, {key: whole[key].to(torch.int8)}):
            save_file({name: whole[name] for name in whole if name != key} | damaged, folder / "model.safetensors")
            with pytest.raises(
                CheckpointError, match=f"(lacks the tensor|has) {key}|{LAYER} .* Its {key.split('.')[-1]}"
            ):
                load(folder)


@pytest.mark.parametrize(
    ("format", "part", "value", "message"),
    [
        (COMPRESSED, "weight_g_idx", 10**6, "doesn't put 32 inputs in each of 4 groups"),
        (COMPRESSED, "weight_g_idx", -1, "doesn't put 32 inputs"),
        (COMPRESSED, "weight_shape", 63, r"weight_shape is \[63, 128\]"),
        (COMPRESSED, "weight_scale", torch.nan, "NaN"),
        (GEMV_FAST, "qzeros", 1.0, "not minus its scales times a zero point"),
        (W4A8, "weight_zeros", 16, "weight_zeros has values above 15"),
        (W4A8, "weight_scales", torch.inf, "infinite values in .*weight_scales"),
        (W4A8, "transform_left", torch.nan, "NaN .*transform_left"),
        (W4A8, "transform_right", -1e5, "transform_right has .* beyond 32,768"),
        (W4A4, "transform_clip", 0.0, "transform_clip is 0,"),
        (W4A4, "transform_clip", 1.5, "transform_clip is 1.5"),
        (W4A4, "transform_clip", torch.nan, "NaN .*transform_clip"),
    ],
)
def test_values_that_make_no_sense_are_named(tmp_path, format, part, value, message):
    folder, _ = twins(tmp_path, format=format, ordered=format == COMPRESSED)
    with editing_tensors(folder) as tensors:
        tensors[f"{LAYER}.{part}"].view(-1)[0] = value
    with pytest.raises(CheckpointError, match=message) as error:
        load(folder)
    assert LAYER in str(error.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4, "format": "marlin", "version": "x"}, "marlin kernels"),
        ({"bits": 4, "group_size": 32, "desc_act": False, "is_marlin_format": True}, "marlin kernels"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes'"),
        ({"load_in_8bit": True}, "'bitsandbytes'"),
        ({"quant_method": "awq", "group_size": 32, "version": "marlin", "zero_point": False}, "'marlin'"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"format": "int-quantized"}}}, "int-quantized"),
    ],
)
def test_another_format_is_refused_by_name_before_its_weights_are_read(checkpoint, settings, message):
    (checkpoint / "model.safetensors").unlink()
    with editing_json(checkpoint / "config.json") as config:
        config["quantization_config"] = settings
    with pytest.raises(CheckpointError, match=message):
        load(checkpoint)


@pytest.mark.parametrize("name", ["model.safetensors", pytest.param("pytorch_model.bin", marks=reads_pickles)])
def test_a_git_lfs_pointer_is_explained(checkpoint, name):
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        load(checkpoint)


@reads_pickles
def test_only_an_archive_reaches_torch(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(2)}, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    (tmp_path / "empty.bin").touch()
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was unpickled"))
    with pytest.raises(CheckpointError, match=r"torch before 1\.6.*again with torch\.save\.$"):
        list_tensors(tmp_path / "old.bin")
    with pytest.raises(CheckpointError, match="damaged"):
        list_tensors(tmp_path / "empty.bin")


def test_a_file_that_shrinks_after_it_was_listed_is_an_error(quantized, tmp_path):
    path = shutil.copy(quantized / "model.safetensors", tmp_path / "model.safetensors")
    stored = list_tensors(path)["lm_head.weight"]
    path.write_bytes(b"")
    with pytest.raises(CheckpointError, match="become shorter"):
        stored.read()


@reads_pickles
@pytest.mark.parametrize("is_located", [True, False])
def test_views_in_a_pickle_are_read_as_torch_reads_them(tmp_path, monkeypatch, is_located):
    if not is_located:
        monkeypatch.setattr("awq.checkpoint.tensors._mapping_origin", lambda *_: None)
    base = torch.arange(60.0).view(6, 10)
    tensors = {
        "base": base,
        "turned": base.T,
        "slice": base[2:5, 1::3],
        "scalar": torch.tensor(7),
        "b": base.bfloat16(),
    }
    torch.save(tensors, tmp_path / "weights.bin")
    stored = list_tensors(tmp_path / "weights.bin")
    assert all((tensor.held is None) == is_located for tensor in stored.values())
    torch.testing.assert_close({key: tensor.read() for key, tensor in stored.items()}, tensors, rtol=0, atol=0)
    torch.testing.assert_close({key: tensor.mapped({}) for key, tensor in stored.items()}, tensors, rtol=0, atol=0)


def test_the_names_of_a_later_transformers_are_no_damage(tmp_path, monkeypatch):
    folder, _ = twins(tmp_path)
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        tensors["model.final_norm.weight"], config["transformers_version"] = tensors.pop("model.norm.weight"), "5.3.0"
    monkeypatch.setattr("awq.hf.weights.transformers", SimpleNamespace(__version__="4.57.1"))
    with pytest.raises(CheckpointError, match="pip install -U transformers"):
        load(folder)
