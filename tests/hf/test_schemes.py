"""W4A8 and W4A4 checkpoints: loading, saving, damage, and the loaders that must refuse them."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from support.checkpoints import editing_json, editing_tensors, load, logits, read_tensors
from support.foreign import by_transformers, twins, typical_error
from support.transformed import both_schemes
from transformers import AutoModelForCausalLM

from awq import AutoAWQForCausalLM
from awq.checkpoint.tensors import StoredTensor
from awq.errors import CheckpointError, InputError
from awq.formats.transformed import INPUT_BITS
from awq.modules.quant_linear import QuantLinear
from awq.quant.choices import W4A4, W4A8
from awq.quantize.solve.rotate.inputs import rounding_hook

LAYER = "model.layers.1.mlp.down_proj"  # 128 inputs, as 8 x 16


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each scheme's checkpoint and its dense twin. Read only."""
    return {scheme: twins(tmp_path_factory.mktemp(scheme), format=scheme) for scheme in INPUT_BITS}


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders[W4A4][0], tmp_path / "edited")


def settings_of(folder):
    return json.loads((folder / "config.json").read_bytes())["quantization_config"]


def assert_each_layer_is_its_twin_on_rounded_inputs(model, twin, bits):
    """Each is given the same input as its twin, since one flipped code would otherwise spread to all later layers."""
    errors = {}

    def compare(name, layer, args, output):
        transform = layer.unpack().transform.to("cpu")
        assert transform.bits == bits
        (rounded,) = rounding_hook(transform, 1)(layer, (args[0].float().cpu(),))
        errors[name] = typical_error(output.float().cpu(), twin.get_submodule(name)(rounded))

    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(compare, name)))
        logits(model)
    assert errors.keys() == layers.keys() and max(errors.values()) < (1e-5 if model.dtype == torch.float32 else 0.01)


@both_schemes
def test_both_loaders_run_it_and_save_it_bit_for_bit(folders, tmp_path, device, scheme):
    packed, dense = folders[scheme]
    ours = load(packed, device)
    theirs = AutoModelForCausalLM.from_pretrained(packed, dtype=ours.dtype, device_map=device)
    assert torch.equal(logits(ours), logits(theirs))
    assert_each_layer_is_its_twin_on_rounded_inputs(ours.model, by_transformers(dense), INPUT_BITS[scheme])

    load(packed, device, torch.float32).save_quantized(tmp_path / "ours")
    AutoModelForCausalLM.from_pretrained(packed, device_map=device).save_pretrained(tmp_path / "theirs")
    for copy in (tmp_path / "ours", tmp_path / "theirs"):
        torch.testing.assert_close(read_tensors(copy), read_tensors(packed), rtol=0, atol=0)
        assert settings_of(copy) == settings_of(packed)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox"])
def test_transposed_and_renamed_layers(tmp_path, model_type):
    packed, dense = twins(tmp_path, model_type, W4A8)
    model = load(packed)
    assert_each_layer_is_its_twin_on_rounded_inputs(model.model, by_transformers(dense, model_type), 8)
    model.save_quantized(tmp_path / "copy")
    torch.testing.assert_close(read_tensors(tmp_path / "copy"), read_tensors(packed), rtol=0, atol=0)


def test_a_block_can_stay_on_disk(folder):
    assert torch.equal(logits(load(folder, {"": "cpu", "model.layers.1": "disk"})), logits(load(folder)))


STOCK_TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM
for folder in sys.argv[1:]:
    try:
        AutoModelForCausalLM.from_pretrained(folder)
    except ValueError as error:
        print(error)
assert "awq" not in sys.modules
"""


def test_transformers_alone_refuses_it(folders):
    command = [sys.executable, "-c", STOCK_TRANSFORMERS, *(packed for packed, _ in folders.values())]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [scheme in error for scheme, error in zip(folders, done.stdout.splitlines(), strict=True)] == [True, True]


@pytest.mark.parametrize("loader", [load, AutoModelForCausalLM.from_pretrained])
def test_a_later_version_asks_for_an_upgrade(folder, loader):
    (folder / "model.safetensors").unlink()
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] |= {"version": "w4a6", "format_version": 2}
    with pytest.raises(CheckpointError, match=r"format_version is 2.*Upgrade awq"):
        loader(folder)


def test_the_settings_of_w4a16_find_no_weights_in_it(folder):
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "awq", "group_size": -1}
    with pytest.raises(CheckpointError, match=r"lacks the tensor .*qweight"):
        load(folder)


@pytest.mark.parametrize(
    ("part", "shape", "message"),
    [
        ("transform_left", (8, 16), r"transform_left is \[8, 16\], and must be a square"),
        ("transform_right", (256,), r"transform_right is \[256\]"),
        ("transform_right", (), r"transform_right is \[\]"),
        ("transform_left", (0, 0), "1 to 256 rows"),
        ("transform_left", (257, 257), "1 to 256 rows"),
        ("transform_left", (16, 16), "take 16 x 16 inputs, and it has 128"),
    ],
)
def test_a_misshapen_factor_is_refused_from_the_header(folder, monkeypatch, part, shape, message):
    with editing_tensors(folder) as tensors:
        tensors[f"{LAYER}.{part}"] = torch.ones(shape, dtype=torch.bfloat16)
    monkeypatch.delattr(StoredTensor, "read")
    with pytest.raises(CheckpointError, match=f"{LAYER}.*{message}"):
        load(folder)


def test_experts_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="experts take 16-bit inputs only"):
        load(twins(tmp_path, "qwen2_moe", W4A8)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "w8a8"}, "must be w4a16, w4a8 or w4a4"),
        ({"scheme": W4A8, "format": "compressed-tensors"}, "format of its own"),
        ({"scheme": W4A4, "quant_config": {"q_group_size": 64}}, "one scale per channel"),
    ],
)
def test_quantize_refuses_what_doesnt_go_with_a_scheme(source, arguments, message):
    with pytest.raises(InputError, match=message):
        AutoAWQForCausalLM.from_pretrained(source).quantize(**arguments)
