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
    reads_pickles,
    relative_error,
)
from support.tiny import save_tiny, tiny_model

from awq import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError, InputError
from awq.hf.load import load_model
from awq.hf.skeleton import build_skeleton, parse_config
from awq.hf.text.tokenizer import load_tokenizer
from awq.ops.dispatch import slow_calls

LAYER = "model.layers.1.mlp.down_proj"
OTHER_TOOLS = [
    *(f"autoawq-llama-{kind}" for kind in ("gemm", "gemv", "gemv-fast", "tied-g64")),
    "autoawq-qwen2-bias",
    "llmcompressor-llama-asym",
    "llmcompressor-llama-sym",
]


@pytest.fixture(scope="module")
def expected(quantized):
    return logits(load(quantized))


@pytest.mark.parametrize("name", OTHER_TOOLS)
def test_other_tools_checkpoints_give_their_logits_and_their_tensors_back(shared, name, device):
    folder, slow_before = shared / "checkpoints" / name, slow_calls()
    reference, model = load_file(folder / "expected.safetensors"), load(folder, device)
    # The GEMV checkpoints' logits come from weights that were rounded to fp16 after dequantizing.
    tolerance = 2e-2 if device != "cpu" else 1e-3 if "gemv" in name else 1e-5
    assert relative_error(logits(model, reference["input_ids"]), reference["logits"]) < tolerance
    assert slow_calls() == slow_before
    state = model.model.state_dict()
    for key, stored in read_tensors(folder).items():
        if "_proj" in key and not key.endswith("bias"):
            torch.testing.assert_close(state[key].cpu(), stored, rtol=0, atol=0)


@pytest.mark.parametrize("place", ["quant_config.json", "quantize_config.json", "text_config"])
def test_settings_are_found_where_tools_keep_them(checkpoint, place, expected):
    with editing_json(checkpoint / "config.json") as config:
        settings = config.pop("quantization_config")
        if place == "text_config":
            config[place] = {"quantization_config": settings}
        else:
            (checkpoint / place).write_text(json.dumps(settings))
    assert Checkpoint(checkpoint).quant_config().spec.group_size == 64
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


def test_a_pickle_is_not_opened_by_a_torch_that_could_run_it(checkpoint, monkeypatch):
    (checkpoint / "model.safetensors").rename(checkpoint / "pytorch_model.bin")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1+cu121"))
    monkeypatch.delattr(torch, "load")
    with pytest.raises(CheckpointError, match=r"pytorch_model.bin is a pickle.*Upgrade to torch 2.6"):
        Checkpoint(checkpoint).tensors()


@reads_pickles
def test_bin_weights_load(checkpoint, expected):
    torch.save(read_tensors(checkpoint), checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").unlink()
    assert torch.equal(logits(load(checkpoint)), expected)


@reads_pickles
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
        ({"quantization_config": {"quant_method": "hqq", "bits": 4, "group_size": 64}}, "quant_method is 'hqq'"),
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


def test_a_hub_id_fetches_only_what_is_needed_from_one_commit(sharded, tmp_path, monkeypatch, expected):
    (sharded / "pytorch_model.bin").write_text("the same weights in another format")
    cache, revisions = tmp_path / "0123abcd", []
    cache.mkdir()

    def snapshot_download(repo_id, allow_patterns, ignore_patterns, revision=None):
        assert repo_id == "owner/name"
        revisions.append(revision)
        for file in sharded.iterdir():
            if file.name in allow_patterns:
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    source = Checkpoint("owner/name", revision="v2")
    assert source.is_quantized
    assert not list(cache.glob("*.safetensors"))
    assert torch.equal(logits(load_model(source, "cpu", "fastest")), expected)
    assert not (cache / "pytorch_model.bin").exists()
    assert revisions == ["v2", cache.name, cache.name]


@reads_pickles
def test_weights_under_another_name_in_a_subfolder(checkpoint, expected):
    torch.save(read_tensors(checkpoint), checkpoint / "awq_model_w4_g64.pt")
    (checkpoint / "model.safetensors").unlink()
    source = Checkpoint(checkpoint.parent, subfolder=checkpoint.name, weights_file="awq_model_w4_g64.pt")
    assert torch.equal(logits(load_model(source, "cpu", "fastest")), expected)
    with pytest.raises(InputError, match="a file in the model's folder"):
        Checkpoint(checkpoint, weights_file="../other.pt")
    with pytest.raises(InputError, match="no download option 'branch'"):
        Checkpoint(checkpoint, branch="v2")


def test_an_empty_name_is_not_the_working_directory(quantized, monkeypatch):
    monkeypatch.chdir(quantized)
    with pytest.raises(InputError, match="name is empty"):
        Checkpoint("")


def test_rotary_settings_as_transformers_5_writes_them_hold_in_any_release(checkpoint):
    with editing_json(checkpoint / "config.json") as config:
        for key in ("rope_theta", "rope_scaling"):
            config.pop(key, None)
        config["rope_parameters"] = {"rope_type": "linear", "factor": 4.0, "rope_theta": 256.0}
    frequencies = build_skeleton(Checkpoint(checkpoint), torch.float32).model.rotary_emb.inv_freq
    torch.testing.assert_close(frequencies, 0.5 ** torch.arange(8.0) / 4)


def test_infinity_as_transformers_5_writes_it_is_read(checkpoint):
    with editing_json(checkpoint / "config.json") as config:
        config["time_step_limit"] = [0.0, {"__float__": "Infinity"}]
    assert parse_config(Checkpoint(checkpoint)).time_step_limit == [0.0, float("inf")]


def test_settings_can_be_overridden(quantized):
    model = load_model(Checkpoint(quantized), "cpu", "fastest", attn_implementation="eager", use_cache=False)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    with pytest.raises(InputError, match="'use_cash' is neither"):
        load_model(Checkpoint(quantized), "cpu", "fastest", use_cash=False)


def test_a_models_own_code_runs_when_it_is_trusted(checkpoint, tmp_path, monkeypatch, expected):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (checkpoint / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    with editing_json(checkpoint / "config.json") as config:
        config.update(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    source = Checkpoint(checkpoint, trust_remote_code=True)
    model = load_model(source, "cpu", "fastest")
    assert type(model).__name__ == "Model"
    assert torch.equal(logits(model), expected)
    assert load_tokenizer(source).bos_token_id == 1
