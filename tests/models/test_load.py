import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import (
    editing_json,
    editing_tensors,
    load,
    logits,
    quantized_model,
    read_tensors,
    relative_error,
)
from support.tiny import save_tiny, tiny_model

from awq import AutoAWQForCausalLM
from awq.errors import CheckpointError
from awq.formats import gemm
from awq.formats.plain import QuantizedWeight
from awq.models.checkpoint import Checkpoint
from awq.models.load import load_tokenizer
from awq.models.skeleton import build_skeleton

LAYER = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def expected(quantized):
    return logits(load(quantized))


@pytest.mark.parametrize("name", ["autoawq-llama-gemm", "autoawq-llama-tied-g64", "autoawq-qwen2-bias"])
def test_autoawq_checkpoints_give_their_logits(shared, name, device):
    reference = load_file(shared / "checkpoints" / name / "expected.safetensors")
    found = logits(load(shared / "checkpoints" / name, device), reference["input_ids"])
    # The expected logits come from weights that were rounded to fp16 after dequantizing.
    assert relative_error(found, reference["logits"]) < (2e-3 if device == "cpu" else 1e-2)


@pytest.mark.parametrize("name", ["autoawq-llama-gemv", "autoawq-llama-gemv-fast", "llmcompressor-llama-sym"])
def test_other_formats_are_refused_by_name(shared, name):
    with pytest.raises(CheckpointError, match=r"is '(gemv|gemv_fast|compressed-tensors)'"):
        load(shared / "checkpoints" / name)


@pytest.mark.parametrize("place", ["quant_config.json", "quantize_config.json", "text_config"])
def test_settings_are_found_where_tools_keep_them(checkpoint, place, expected):
    with editing_json(checkpoint / "config.json") as config:
        settings = config.pop("quantization_config")
        if place == "text_config":
            config[place] = {"quantization_config": settings}
        else:
            (checkpoint / place).write_text(json.dumps(settings))
    assert Checkpoint(checkpoint).quant_config().group_size == 64
    if place != "text_config":  # that spelling belongs to models with several parts, which a Llama is not
        assert torch.equal(logits(load(checkpoint)), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True},
        {"quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": None},
        {"quant_method": "awq", "group_size": 64, "version": "gemm", "modules_to_not_convert": [], "do_fuse": False},
        {"bits": 4, "group_size": 64, "modules_to_not_convert": ["gate"]},  # the tensors' names decide
    ],
)
def test_every_spelling_loads(checkpoint, settings, expected):
    with editing_json(checkpoint / "config.json") as config:
        config["quantization_config"] = settings
    assert torch.equal(logits(load(checkpoint)), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_from_a_windows_editor_loads(checkpoint, encoding, expected):
    edited = checkpoint.glob("*.json" if encoding == "utf-8-sig" else "[cg]*config.json")
    for path in edited:
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    model = load(checkpoint)
    assert torch.equal(logits(model), expected)
    assert model.model.generation_config.eos_token_id == 2
    assert load_tokenizer(Checkpoint(checkpoint)).bos_token_id == 1


def test_tied_embeddings_load_from_either_name(tmp_path):
    model = quantized_model(save_tiny(tmp_path / "source", tiny_model(tie_word_embeddings=True)))
    model.save_quantized(tmp_path / "out")
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    assert [name in read_tensors(tmp_path / "out") for name in names] == [True, False]
    for stored in (names[:1], names[1:], names):
        with editing_tensors(tmp_path / "out") as tensors:
            embedding, *_ = [tensors.pop(name) for name in names if name in tensors]
            tensors.update({name: embedding.clone() for name in stored})
        loaded = load(tmp_path / "out")
        assert loaded.model.lm_head.weight is loaded.model.model.embed_tokens.weight
        torch.testing.assert_close(logits(loaded), logits(model))


def test_a_head_that_differs_from_a_tied_embedding_is_used(checkpoint, expected):
    with editing_json(checkpoint / "config.json") as config:
        config["tie_word_embeddings"] = True
    assert torch.equal(logits(load(checkpoint)), expected)


@pytest.fixture
def sharded(quantized, tmp_path):
    load(quantized).save_quantized(tmp_path / "sharded", shard_size="40KB")
    assert len(list((tmp_path / "sharded").glob("model-*-of-*.safetensors"))) > 2
    return tmp_path / "sharded"


def test_shards_load(sharded, expected):
    assert torch.equal(logits(load(sharded)), expected)


def test_a_missing_shard_is_named(sharded):
    next(sharded.glob("model-00002-*")).unlink()
    with pytest.raises(CheckpointError, match="lacks the shard model-00002"):
        load(sharded)


@pytest.mark.parametrize("shard", ["../x.safetensors", "..\\x.safetensors", "{outside}", "C:x.safetensors", "..", ""])
def test_a_shard_outside_the_folder_is_refused(sharded, shard):
    outside = shutil.copy(next(sharded.glob("model-00001-*")), sharded.parent / "x.safetensors")
    with editing_json(sharded / "model.safetensors.index.json") as index:
        index["weight_map"]["lm_head.weight"] = shard.format(outside=outside)
    with pytest.raises(CheckpointError, match="not a file in its folder"):
        load(sharded)


def test_bin_weights_load(checkpoint, expected):
    torch.save(read_tensors(checkpoint), checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    assert torch.equal(logits(load(checkpoint)), expected)


def test_a_pickle_is_never_executed(checkpoint, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    torch.save({"weight": Payload()}, checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="more than tensors"):
        load(checkpoint)
    assert not (tmp_path / "executed").exists()


def test_code_that_a_config_names_is_never_run(checkpoint, tmp_path, expected):
    (checkpoint / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with editing_json(checkpoint / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
        config["_attn_implementation_internal"] = config["attn_implementation"] = "no such attention"
    assert torch.equal(logits(load(checkpoint)), expected)
    with editing_json(checkpoint / "config.json") as config:
        config["model_type"] = "custom"
    with pytest.raises(CheckpointError, match="never runs a checkpoint's own code"):
        load(checkpoint)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float32, 0)])
def test_scales_of_another_type_and_a_stale_buffer_load(checkpoint, dtype, tolerance, expected):
    with editing_tensors(checkpoint) as tensors:
        tensors.update({name: tensor.to(dtype) for name, tensor in tensors.items() if name.endswith(".scales")})
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.zeros(8)
    assert relative_error(logits(load(checkpoint)), expected) <= tolerance


def test_activation_scales_divide_the_activation(tmp_path, device):
    model = tiny_model("starcoder2")
    model.config.quantization_config = {"quant_method": "awq", "group_size": 64}
    folder = save_tiny(tmp_path, model)
    weight, scales = QuantizedWeight.random(64, 128, 64), torch.linspace(0.02, 0.2, 128)
    model.model.layers[0].mlp.c_proj.weight.data = weight.dequantize() / scales
    with editing_tensors(folder) as tensors:
        del tensors["model.layers.0.mlp.c_proj.weight"]
        tensors.update({f"model.layers.0.mlp.c_proj.{name}": part for name, part in gemm.pack(weight).items()})
        tensors["model.layers.0.mlp.act.scales"] = scales
    assert relative_error(logits(load(folder, device)), logits(model)) < (1e-5 if device == "cpu" else 1e-2)


def test_every_missing_tensor_is_refused(checkpoint, quantized):
    complete = read_tensors(quantized)
    for name in [name for name in complete if ".layers." not in name or ".1.mlp.d" in name or "1.input_" in name]:
        with editing_tensors(checkpoint) as tensors:
            tensors.update(complete)
            del tensors[name]
        with pytest.raises(CheckpointError, match=f"lacks the tensor {name}"):
            load(checkpoint)


@pytest.mark.parametrize("name", [f"{LAYER}.weight", f"{LAYER}.bias", f"{LAYER}.g_idx", "model.layers.2.mlp.scales"])
def test_an_unused_tensor_is_refused(checkpoint, name):
    with editing_tensors(checkpoint) as tensors:
        tensors[name] = torch.zeros(64)
    with pytest.raises(CheckpointError, match=f"{name}, which the model doesn't use"):
        load(checkpoint)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (f"{LAYER}.qweight", lambda tensor: tensor[:64], "shape"),
        (f"{LAYER}.qweight", torch.Tensor.float, "torch.float32"),
        (f"{LAYER}.qzeros", lambda tensor: tensor.T, "shape"),
        (f"{LAYER}.scales", lambda tensor: tensor.index_fill(1, torch.tensor(37), torch.nan), "NaN"),
        (f"{LAYER}.scales", lambda tensor: tensor.index_fill(1, torch.tensor(37), torch.inf), "infinite"),
        ("model.norm.weight", lambda tensor: tensor[:1], "shape"),
        ("lm_head.weight", lambda tensor: tensor.to(torch.int8), "torch.int8"),
    ],
)
def test_a_damaged_tensor_is_named(checkpoint, name, damage, message, device):
    with editing_tensors(checkpoint) as tensors:
        tensors[name] = damage(tensors[name])
    with pytest.raises(CheckpointError, match=message) as error:
        load(checkpoint, device)
    assert name in str(error.value)


def test_an_unquantized_source_is_held_to_the_same_account(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    with editing_tensors(folder) as tensors:
        del tensors[f"{LAYER}.weight"]
    with pytest.raises(CheckpointError, match=f"lacks the tensor {LAYER}.weight"):
        AutoAWQForCausalLM.from_pretrained(folder)


def test_a_source_saved_without_its_trunks_name_loads(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    with editing_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)
    torch.testing.assert_close(logits(AutoAWQForCausalLM.from_pretrained(folder)), logits(tiny_model()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 64}}, "quant_method is 'gptq'"),
        ({"quantization_config": {"quant_method": "awq"}}, "no group_size"),
        ({"quantization_config": {"group_size": 32}}, "shape"),
        ({"quantization_config": {"group_size": 48}}, "groups of 48"),
        ({"quantization_config": "awq"}, "dictionary"),
        ({"quantization_config": None}, "not quantized"),
        ({"num_hidden_layers": 1}, "doesn't use"),
        ({"num_hidden_layers": 3}, "lacks the tensor"),
        ({"num_hidden_layers": 10**9}, "more than 1024 layers"),
        ({"hidden_size": "wide"}, "can build"),
        ({"model_type": ["llama"]}, "model_type"),
    ],
)
def test_a_wrong_config_is_refused(checkpoint, change, message):
    with editing_json(checkpoint / "config.json") as config:
        config.update(change)
    with pytest.raises(CheckpointError, match=message):
        load(checkpoint)


def test_a_skeleton_holds_no_weights_and_leaves_torch_as_it_was(quantized):
    state = torch.get_rng_state()
    model = build_skeleton(Checkpoint(quantized), torch.float16)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert torch.equal(model.model.rotary_emb.inv_freq, tiny_model().model.rotary_emb.inv_freq)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.nn.Linear(1, 1).weight.is_meta


def test_a_hub_id_fetches_only_what_is_needed(sharded, tmp_path, monkeypatch, expected):
    (sharded / "pytorch_model.bin").write_text("the same weights in another format")
    cache = tmp_path / "cache"
    cache.mkdir()

    def snapshot_download(repo_id, allow_patterns):
        assert repo_id == "owner/name"
        for file in sharded.iterdir():
            if file.name in allow_patterns:
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(CheckpointError, match="already quantized"):
        AutoAWQForCausalLM.from_pretrained("owner/name")
    assert not list(cache.glob("*.safetensors"))
    assert torch.equal(logits(load("owner/name")), expected)
    assert not (cache / "pytorch_model.bin").exists()
