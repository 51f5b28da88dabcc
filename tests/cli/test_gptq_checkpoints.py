"""Whole checkpoints of GPTQ and AutoRound, and those with scales for a cache: loaded, saved, converted and made."""

import json
import sys
from types import ModuleType

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.checkpoints import editing_json, editing_tensors, load, logits, read_tensors, relative_error
from support.foreign import by_transformers, random_like, twins
from support.runs import divergence, quantize_folder, stop_at_the_second_block
from support.tiny import save_tiny, tiny_model, token_ids
from transformers import AutoModelForCausalLM

from awq import AutoAWQForCausalLM
from awq.errors import CheckpointError
from awq.formats import COMPRESSED
from awq.formats.gptq import GptqFormat
from awq.integrations.transformers import _is_ours
from awq.modules.experts import QuantExperts
from awq.quant.spec import WeightSpec

V2 = GptqFormat()
LAYER = "model.layers.1.mlp.down_proj"
# Each with whether it is saved again bit for bit, which a short last group and 7 bits are not.
OTHER_TOOLS = {
    "gptqmodel-llama-sym": True,
    "gptqmodel-llama-asym-order": False,
    "gptqmodel-llama-dynamic": True,
    "gptqmodel-llama-planes": False,
    "gptqmodel-qwen2-v2-static": True,
    "gptqmodel-mixtral": True,
    "autogptq-llama-asym-order": True,
    "autogptq-llama-zero-points": True,
    "autogptq-llama-3bit-channel": True,
    "autoround-llama-gptq": True,
    "autoround-llama-plain": True,
    "autoround-llama-awq": True,
    "autoround-llama-as-gptq": True,
    "llmcompressor-llama-groups-cache": True,
}


@pytest.fixture
def convert(awq, tmp_path):
    def run(folder, format, says=""):
        out = tmp_path / f"{folder.name}.{format}"
        status, _, logged = awq("convert", folder, out, "--format", format)
        assert status == 0 and says in logged, logged
        return out

    return run


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_tensors(found, expected):
    torch.testing.assert_close(read_tensors(found), read_tensors(expected), rtol=0, atol=0)


def requantize(packed, dense, layer, spec):
    """Gives one layer of twins another spec, and its rule."""
    with editing_tensors(packed) as tensors, editing_tensors(dense) as whole:
        weight = random_like(layer, whole[f"{layer}.weight"].shape, spec)
        tensors.pop(f"{layer}.weight", None)
        tensors |= {f"{layer}.{name}": part for name, part in V2.pack(weight).items()}
        whole[f"{layer}.weight"] = weight.dequantize()
    with editing_json(packed / "config.json") as config:
        rule = {"bits": spec.bits, "group_size": spec.group_size}
        config["quantization_config"].setdefault("dynamic", {})[f".*{layer}"] = rule


@pytest.mark.parametrize("name", OTHER_TOOLS)
def test_other_tools_checkpoints_keep_their_logits_when_loaded_saved_and_converted(shared, tmp_path, convert, name):
    if not (folder := shared / "checkpoints" / name).is_dir():
        pytest.skip(f"needs the reference checkpoint {name}")
    if "mixtral" in name and transformers.__version__.startswith("4."):
        pytest.skip("GPTQModel stored it under transformers 5's names")
    reference, model = load_file(folder / "expected.safetensors"), load(folder)
    model.save_quantized(tmp_path / "saved")
    other = convert(folder, "gptq" if name.startswith(("llmcompressor", "autoround")) else "compressed-tensors")
    for each in (model, load(tmp_path / "saved"), load(other)):
        assert relative_error(logits(each, reference["input_ids"]), reference["logits"]) < 1e-5
    if OTHER_TOOLS[name]:
        (stored,) = (load_file(path) for path in folder.glob("*model*.safetensors"))
        torch.testing.assert_close(read_tensors(tmp_path / "saved"), stored, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_nothing_is_lost_from_awq_to_gptq_and_back(tmp_path, convert, model_type):
    packed, _ = twins(tmp_path, model_type)
    converted = convert(packed, "gptq", says="vLLM loads GPTQ only if it is symmetric")
    assert settings_of(converted)["checkpoint_format"] == "gptq_v2"
    model = load(converted)
    assert torch.equal(logits(model), logits(load(packed)))
    assert any(isinstance(module, QuantExperts) for module in model.modules()) == (model_type == "mixtral")
    assert_same_tensors(convert(converted, "awq"), packed)


def test_activation_order_is_kept_or_refused(tmp_path, convert, refused):
    packed, dense = twins(tmp_path, "qwen2_moe", V2, ordered=True)
    assert relative_error(logits(load(packed)), logits(by_transformers(dense))) < 1e-5
    back = convert(convert(packed, "compressed-tensors"), "gptq")
    assert settings_of(back)["desc_act"]
    assert_same_tensors(back, packed)
    assert "activation order" in refused("convert", packed, tmp_path / "out", "--format", "awq")


def test_rules_may_give_the_head_and_single_experts_other_widths(tmp_path, convert, refused):
    packed, dense = twins(tmp_path, "qwen2_moe", V2)
    requantize(packed, dense, "lm_head", WeightSpec(-1, 8))
    requantize(packed, dense, "model.layers.0.mlp.experts.2.up_proj", WeightSpec(64, 2))
    requantize(packed, dense, "model.layers.0.mlp.experts.3.up_proj", WeightSpec(32, 3))
    model, expected = load(packed), logits(by_transformers(dense))
    assert [isinstance(block.mlp.experts, QuantExperts) for block in model.model.model.layers] == [False, True]
    converted = convert(convert(packed, "compressed-tensors"), "gptq")
    assert settings_of(converted)["lm_head"]
    assert_same_tensors(converted, packed)
    assert relative_error(logits(model), expected) < 1e-5
    assert "holds 4-bit layers" in refused("convert", packed, tmp_path / "out", "--format", "awq")


def test_a_short_last_group_is_saved_and_converted_as_smaller_groups(tmp_path, convert):
    packed, _ = twins(tmp_path, format=V2, model=tiny_model(intermediate_size=96))
    with editing_tensors(packed) as tensors:
        for key in [key for key in tensors if key.endswith(("qzeros", "scales", "g_idx"))]:
            tensors[key] = tensors[key] // 2 if key.endswith("g_idx") else tensors[key][::2]
    with editing_json(packed / "config.json") as config:
        config["quantization_config"]["group_size"] = 64
    model = load(packed)
    model.save_quantized(tmp_path / "saved")
    assert read_tensors(tmp_path / "saved")[f"{LAYER}.scales"].shape == (3, 64)
    for folder in (tmp_path / "saved", convert(packed, "awq")):
        assert relative_error(logits(load(folder)), logits(model)) < 1e-5


@pytest.mark.parametrize(("stem", "stated"), [("gptq_model-4bit-32g", None), ("x.y", "x.y"), ("no-act-order", "../x")])
def test_an_early_checkpoint_has_its_own_settings_file_weights_name_and_idle_biases(tmp_path, convert, stem, stated):
    packed, dense = twins(tmp_path, format=GptqFormat.holding([WeightSpec(32, symmetric=True)]), symmetric=True)
    with editing_tensors(packed) as tensors:
        tensors[f"{LAYER}.bias"] = torch.zeros(64)
    with editing_json(packed / "config.json") as config:
        del config["quantization_config"]
    settings = {"bits": 4, "group_size": 32, "desc_act": False, "model_file_base_name": stated}
    (packed / "quantize_config.json").write_text(json.dumps(settings))
    (packed / "model.safetensors").rename(packed / f"{stem}.safetensors")
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(packed)), logits(by_transformers(dense))) < 1e-5
    unpacked = convert(packed, "dense")
    assert_same_tensors(unpacked, dense)
    assert [path.name for path in unpacked.glob("*.safetensors")] == ["model.safetensors"]


def test_a_bias_that_adds_something_and_a_quantized_embedding_are_refused(tmp_path):
    packed, dense = twins(tmp_path, format=V2)
    with editing_tensors(packed) as tensors:
        tensors[f"{LAYER}.bias"] = torch.eye(64)[5]
    with pytest.raises(CheckpointError, match=f"{LAYER}.bias, which the model doesn't use"):
        load(packed)
    requantize(packed, dense, "model.embed_tokens", WeightSpec(32))
    with pytest.raises(CheckpointError, match="has a quantized embedding"):
        load(packed)


def test_settings_that_the_config_lost_are_taken_from_gptqs_own_file(tmp_path):
    packed, _ = twins(tmp_path, format=V2)
    expected = logits(load(packed))
    (packed / "quantize_config.json").write_text(json.dumps(settings_of(packed)))
    with editing_json(packed / "config.json") as config:
        config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "format": None}
    assert torch.equal(logits(load(packed)), expected)


def test_transformers_leaves_other_tools_checkpoints_to_their_library_if_it_is_installed(tmp_path, monkeypatch):
    packed, _ = twins(tmp_path, format=V2)
    monkeypatch.setitem(sys.modules, "gptqmodel", ModuleType("gptqmodel"))
    assert _is_ours(packed, None, None) and not _is_ours(packed, None, object())
    with editing_json(packed / "config.json") as config:
        del config["quantization_config"]["meta"]
    assert not _is_ours(packed, None, None)
    for library in ("gptqmodel", "auto_gptq"):
        monkeypatch.setitem(sys.modules, library, None)
    model = AutoModelForCausalLM.from_pretrained(packed)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tmp_path / "saved", packed)
    assert torch.equal(logits(load(tmp_path / "saved")), logits(model))
    assert model.to(torch.bfloat16).dtype == torch.bfloat16


def test_scales_for_a_cache_stay_with_their_format_and_the_user_is_told_otherwise(tmp_path, convert):
    packed, dense = twins(tmp_path, format=COMPRESSED, scale_dtype=torch.float32)
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    with editing_tensors(packed) as tensors:
        tensors |= {f"model.layers.{n}.self_attn.{part}_scale": torch.tensor([0.05]) for n in (0, 1) for part in "kv"}
    with editing_json(packed / "config.json") as config:
        config["quantization_config"]["kv_cache_scheme"] = scheme
    load(packed).save_quantized(tmp_path / "saved")
    for folder in (tmp_path / "saved", convert(packed, "compressed-tensors")):
        assert_same_tensors(folder, packed)
        assert settings_of(folder)["kv_cache_scheme"] == scheme
    assert_same_tensors(convert(packed, "dense", says="Leaving out model.layers.0.self_attn.k_scale"), dense)


@pytest.mark.parametrize(
    ("options", "label", "limit"),
    [({"head_bits": 8}, "gptq", 0.1), ({"bits": 5}, "gptq_p", 0.02), ({"size": "110KB"}, "gptq_v2", 0.5)],
)
def test_quantizing_writes_the_most_widely_read_variant(tmp_path, caplog, options, label, limit):
    original = tiny_model(vocab_size=288).bfloat16()
    source = save_tiny(tmp_path / "source", original)
    quantize_folder(source, out := tmp_path / "out", format="gptq", **options)
    settings, tensors = settings_of(out), read_tensors(out)
    assert (settings["checkpoint_format"], settings["sym"], settings["desc_act"]) == (label, label == "gptq", False)
    assert ("vLLM loads GPTQ only" in caplog.text) == (label != "gptq")
    assert settings["lm_head"] == ("lm_head.qweight" in tensors) == ("bits" not in options)
    assert "model.embed_tokens.weight" in tensors
    assert "size" not in options or (out / "model.safetensors").stat().st_size <= 110_000
    assert divergence(load(out), original.float()) < limit


def test_a_stopped_run_and_one_in_memory_give_gptq(source, text_file, tmp_path, awq):
    common = ["--format", "gptq", "--calib", text_file, "--samples", 4, "--seq-len", 32, "--effort", "fast"]
    stop_at_the_second_block([source, tmp_path / "resumed", *common])
    assert "Resuming after 1" in awq("quantize", source, tmp_path / "resumed", *common)[2]
    assert awq("quantize", source, tmp_path / "whole", *common)[0] == 0
    assert_same_tensors(tmp_path / "resumed", tmp_path / "whole")

    model = AutoAWQForCausalLM.from_pretrained(source)
    model.quantize(calib_data=token_ids(4, 32), max_calib_samples=4, max_calib_seq_len=32, effort="fast", format="gptq")
    model.save_quantized(tmp_path / "saved")
    assert settings_of(tmp_path / "saved") == settings_of(tmp_path / "whole")
    assert relative_error(logits(load(tmp_path / "saved")), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("settings", "bits", "reason"), [({"tie_word_embeddings": True}, 8, "tied"), ({}, 3, "multiples of 32")]
)
def test_a_head_that_gptq_cant_hold_is_refused(tmp_path, refused, settings, bits, reason):
    source = save_tiny(tmp_path / "source", tiny_model(**settings))
    assert reason in refused("quantize", source, "--dry-run", "--format", "gptq", "--head-bits", bits)
