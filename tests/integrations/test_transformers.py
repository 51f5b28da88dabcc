import copy
import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.checkpoints import editing_json, editing_tensors, load, logits, read_tensors, relative_error
from support.foreign import by_transformers, twins
from support.tiny import tiny_tokenizer, token_ids
from transformers import AutoModel, AutoModelForCausalLM, LlamaForCausalLM, pipeline

from awq import integrations
from awq.errors import CheckpointError, InputError
from awq.formats import GEMM, GEMV, GEMV_FAST
from awq.modules.quant_linear import QuantLinear
from awq.ops import dispatch

LAYER = "model.layers.1.mlp.down_proj"


def assert_saves_the_same(model, folder, copied):
    model.save_pretrained(copied)
    torch.testing.assert_close(read_tensors(copied), read_tensors(folder), rtol=0, atol=0)
    found, expected = (json.loads((each / "config.json").read_bytes()) for each in (copied, folder))
    settings = found["quantization_config"]
    assert settings["modules_to_not_convert"]  # vLLM misreads a config without any
    assert settings == expected["quantization_config"] | {"modules_to_not_convert": settings["modules_to_not_convert"]}


@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        *(("llama", format) for format in (GEMM, GEMV, GEMV_FAST)),
        *((model_type, GEMM) for model_type in ("gpt2", "gpt_neox", "mixtral", "qwen2_moe", "llava")),
    ],
)
def test_it_loads_onto_the_kernels_and_saves_bit_for_bit(tmp_path, device, model_type, format):
    packed, dense = twins(tmp_path, model_type, format, group_size=64)
    auto = transformers.AutoModelForImageTextToText if model_type == "llava" else AutoModelForCausalLM
    dtype, slow_calls = torch.float32 if device == "cpu" else torch.float16, dispatch.slow_calls()
    model = auto.from_pretrained(packed, dtype=dtype, device_map=device)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert any(isinstance(module, QuantLinear) for module in model.modules())
    error = relative_error(logits(model), logits(by_transformers(dense, model_type)))
    assert error < (1e-3 if device == "cpu" else 0.1)  # in 16 bits a token may go to another expert
    assert dispatch.slow_calls() == slow_calls
    assert_saves_the_same(auto.from_pretrained(packed, device_map=device), packed, tmp_path / "copy")


@pytest.mark.parametrize("name", ["llama-gemm", "llama-gemv", "llama-gemv-fast", "llama-tied-g64", "qwen2-bias"])
def test_autoawqs_own_checkpoints(shared, tmp_path, name):
    folder = shared / "checkpoints" / f"autoawq-{name}"
    expected, model = load_file(folder / "expected.safetensors"), AutoModelForCausalLM.from_pretrained(folder)
    assert_saves_the_same(model, folder, tmp_path)
    assert relative_error(logits(model.to(torch.float32), expected["input_ids"]), expected["logits"]) < 2e-3


def test_scaled_activations(tmp_path):
    packed, dense = twins(tmp_path, "gpt_neox")
    scales = torch.linspace(0.5, 2, 128)
    with editing_tensors(packed) as tensors, editing_tensors(dense) as whole:
        tensors["gpt_neox.layers.0.mlp.act.scales"] = scales
        whole["gpt_neox.layers.0.mlp.dense_4h_to_h.weight"] /= scales
    model = AutoModelForCausalLM.from_pretrained(packed)
    assert relative_error(logits(model), logits(by_transformers(dense))) < 1e-3
    assert_saves_the_same(model, packed, tmp_path / "copy")


@pytest.mark.parametrize("file", ["config.json", "quant_config.json", "quantize_config.json"])
def test_settings_that_transformers_would_overlook(checkpoint, quantized, file):
    old = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    with editing_json(checkpoint / "config.json") as config:
        config["quantization_config"] = old
        if file != "config.json":
            (checkpoint / file).write_text(json.dumps(config.pop("quantization_config")))
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(checkpoint)), logits(load(quantized)))


@pytest.mark.parametrize("by_name", [True, False])
def test_a_pipeline_generates(quantized, device, by_name):
    tokenizer, dtype = tiny_tokenizer(), torch.float32 if device == "cpu" else torch.float16
    model = str(quantized) if by_name else load(quantized, device)
    generator = pipeline("text-generation", model, tokenizer=tokenizer, device=device, dtype=dtype)
    [result] = generator("the river", max_new_tokens=8, do_sample=False, return_tensors=True)
    prompt = tokenizer("the river", return_tensors="pt").input_ids.to(device)
    assert result["generated_token_ids"] == load(quantized, device).model.generate(prompt, max_new_tokens=8)[0].tolist()


def test_a_models_own_class_takes_the_usual_arguments(quantized, caplog):
    arguments = {"attn_implementation": "eager", "use_cache": False, "torch_dtype": torch.bfloat16, "gguf_file": None}
    arguments |= {"subfolder": quantized.name, "offload_folder": "unused", "output_loading_info": True}
    model, report = LlamaForCausalLM.from_pretrained(quantized.parent, **arguments)
    assert (model.config._attn_implementation, model.config.use_cache, model.dtype) == ("eager", False, torch.bfloat16)
    assert not any(report.values()) and "`offload_folder` has no effect" in caplog.text
    assert '"quant_method": "awq"' in repr(model.config.quantization_config)
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))
    with pytest.raises(InputError, match="with `tp_plan`"):
        LlamaForCausalLM.from_pretrained(quantized, ignore_mismatched_sizes=False, tp_plan="auto")
    with pytest.raises(InputError, match="'no_such_setting' is neither"):
        LlamaForCausalLM.from_pretrained(quantized, no_such_setting=1)


def test_the_trunk_loads_and_saves_alone_and_a_new_head_is_refused(quantized, tmp_path):
    AutoModel.from_pretrained(quantized).save_pretrained(tmp_path)
    found, expected = AutoModel.from_pretrained(tmp_path), load(quantized).model.model
    assert torch.equal(found(token_ids(1, 5)).last_hidden_state, expected(token_ids(1, 5)).last_hidden_state)
    with pytest.raises(InputError, match="no weights for the head of a LlamaForSequenceClassification"):
        transformers.AutoModelForSequenceClassification.from_pretrained(quantized)


def test_a_models_own_class_loads_from_the_hub(quantized, tmp_path):
    commit, repository = "1" * 40, tmp_path / "models--owner--name"
    shutil.copytree(quantized, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    for kind in (LlamaForCausalLM, AutoModelForCausalLM):
        model = kind.from_pretrained("owner/name", revision="v2", cache_dir=tmp_path, local_files_only=True)
        assert torch.equal(logits(model), logits(load(quantized)))


def test_a_device_map_splits_the_model(quantized, device):
    places = {"": device, "model.layers.0": "disk", "model.layers.1": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(quantized, dtype=torch.float16, device_map=places)
    assert model.hf_device_map["model.layers.0"] == "disk"
    assert relative_error(logits(model), logits(load(quantized))) < 0.02
    assert model.generate(token_ids(1, 5).to(device), max_new_tokens=3, min_new_tokens=3).shape == (1, 8)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(f"{LAYER}.qzeros"), f"{LAYER}.qzeros"),
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight"),
        (lambda tensors: tensors.update(stray=torch.ones(1)), "stray"),
        (lambda tensors: tensors.update({f"{LAYER}.qweight": tensors[f"{LAYER}.qweight"][1:]}), f"{LAYER}.qweight"),
        (lambda tensors: tensors[f"{LAYER}.scales"].fill_(torch.nan), "NaN"),
    ],
)
def test_a_damaged_checkpoint_is_refused(checkpoint, damage, message):
    with editing_tensors(checkpoint) as tensors:
        damage(tensors)
    with pytest.raises(CheckpointError, match=message):
        AutoModelForCausalLM.from_pretrained(checkpoint)
    with pytest.raises(CheckpointError, match=message):
        pipeline("text-generation", str(checkpoint))


def test_other_models_load_as_ever(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "dense")
    with editing_tensors(folder) as tensors:
        del tensors["model.norm.weight"]
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert list(report["missing_keys"]) == ["model.norm.weight"] and not hasattr(model, "hf_quantizer")
    with pytest.raises(ValueError, match="pre-quantized"):
        AutoModelForCausalLM.from_pretrained(source, quantization_config=transformers.AwqConfig())


def test_an_integration_that_fails_lets_the_import_go_on(tmp_path, monkeypatch, caplog):
    (tmp_path / "changed_library.py").write_text("loaded = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(integrations.INTEGRATIONS, "changed_library", "awq.errors")  # which has no `install`
    module = __import__("changed_library")
    del sys.modules["changed_library"]
    assert module.loaded and type(module.__spec__.loader).__name__ == "SourceFileLoader"
    assert "This changed_library can't use awq's models" in caplog.text


IMPORTED_FIRST = """
import sys
import awq
assert not {"torch", "transformers", "numpy"} & sys.modules.keys()
assert sorted(name for name in sys.modules if name.startswith("awq")) == ["awq", "awq.integrations"]
sys.modules.update(accelerate=None, gptqmodel=None, compressed_tensors=None, peft=None)
from transformers import AutoModelForCausalLM
"""
IMPORTED_LAST = """
import importlib.util, logging, os, sys, warnings
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

def state():
    others = {name: kind for name, kind in AUTO_QUANTIZER_MAPPING.items() if name != "awq"}
    settings = torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision()
    python = dict(os.environ), [*warnings.filters], [*logging.root.handlers]
    return others, settings, python, torch.get_rng_state().tolist()

if peft := importlib.util.find_spec("peft"):
    import peft
before = state()
import awq
assert state() == before
if peft:
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(sys.argv[1]), peft.LoraConfig())
"""


def test_peft_needs_no_import_of_awq_for_other_models(source):
    if not pytest.importorskip("peft").__version__.startswith(("0.17", "0.18")):
        pytest.skip("only peft 0.17 and 0.18 import awq by themselves")
    code = (
        "import sys, peft, transformers; model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]); "
        "print(peft.get_peft_model(model, peft.LoraConfig()).merge_and_unload())"
    )
    done = subprocess.run([sys.executable, "-c", code, source], capture_output=True, text=True)
    assert "LlamaForCausalLM" in done.stdout, done.stderr


@pytest.mark.parametrize("imports", [IMPORTED_FIRST, IMPORTED_LAST], ids=["first", "last"])
def test_importing_awq_is_all_that_it_takes_and_all_that_it_does(quantized, imports):
    code = f"{imports}\nprint(AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map='cpu'))"
    done = subprocess.run([sys.executable, "-c", code, quantized], capture_output=True, text=True)
    assert done.stdout.count("QuantLinear") == 7, done.stderr


@pytest.mark.skipif(not transformers.__version__.startswith("4."), reason="transformers 5 never looks for awq")
def test_transformers_4_finds_autoawqs_layers_where_it_looks(tmp_path):
    """As it does on a GPU, when nothing has imported awq."""
    from transformers.integrations import replace_quantization_scales, replace_with_awq_linear

    packed, dense = twins(tmp_path, "gpt_neox")
    model, settings = by_transformers(dense), transformers.AwqConfig(group_size=32)
    expected = logits(model)
    model, _ = replace_with_awq_linear(model, ["embed_out"], settings)
    replace_quantization_scales(model, "gpt_neox").load_state_dict(read_tensors(packed), strict=False)
    assert relative_error(logits(model), expected) < 1e-3
