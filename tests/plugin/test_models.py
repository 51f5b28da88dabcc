"""A real vLLM with the flag gives awq's own logits. Without a GPU, it runs on awq's CPU kernels."""

import json
import shutil
from importlib.metadata import version

import pytest
import torch
from support.architectures import MIXTURES
from support.checkpoints import editing_json, editing_tensors, load, logits, relative_error
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model, token_ids

from _awq_vllm import METHOD

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
EXPERTS = {"moe_intermediate_size": 128}
PROMPTS = [token_ids(1, length, length)[0].remainder(90).tolist() for length in (3, 20)]
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
LINEAR, VOCABULARY, ROUTED = "PackedLinearMethod", "PackedVocabularyMethod", "PackedExpertsMethod"


def checkpoint(folder, family="llama", settings=None, **options):
    experts = {**MIXTURES[family][0], **EXPERTS} if family in MIXTURES else {}
    source = save_tiny(folder / "source", tiny_model(family, **SIZES | experts | (settings or {})).half())
    quantize_folder(source, folder / "out", **options)
    return folder / "out"


def assert_agrees(found, log, reference, methods=(LINEAR,)):
    assert found, log[-6000:]
    assert {name for name in found["methods"] if name.startswith("Packed")} == set(methods)
    assert "slower" not in log
    for prompt, tokens, logprobs in zip(PROMPTS, found["tokens"], found["logprobs"], strict=True):
        expected = logits(reference, torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1]
        centred = (each - each.mean(1, keepdim=True) for each in (torch.tensor(logprobs), expected))
        assert relative_error(*centred) < 0.01


@pytest.mark.parametrize(
    ("family", "settings", "options", "parallel", "methods"),
    [
        pytest.param("llama", {}, {}, {}, [LINEAR], id="awq"),
        pytest.param("qwen2", {}, {}, TENSOR, [LINEAR], id="biases, and groups that the ranks cut"),
        pytest.param("phi3", {}, {"format": "gptq"}, TENSOR, [LINEAR], id="gptq, stored joined"),
        pytest.param("llama", {}, {"format": "gptq", "bits": 3}, TENSOR, [LINEAR], id="gptq that vllm refuses"),
        pytest.param("llama", {}, {"format": "gptq", "head_bits": 8}, TENSOR, [LINEAR, VOCABULARY], id="gptq's head"),
        pytest.param("llama", {}, {"group_size": -1, "bits": 8}, TENSOR, [LINEAR], id="per channel"),
        pytest.param("llama", {}, {"bits": 5, "head_bits": 6}, TENSOR, [LINEAR, VOCABULARY], id="5 and 6 bits"),
        pytest.param("llama", {}, {"bits": 2, "skipped": ("o_proj",)}, PIPELINE, [LINEAR], id="2 bits in a pipeline"),
        pytest.param(
            "llama", {"tie_word_embeddings": True}, {"size": "4.5bpw"}, TENSOR, [LINEAR, VOCABULARY], id="a size, tied"
        ),
        pytest.param("qwen3_moe", {}, {}, {}, [LINEAR, ROUTED], id="experts"),
        pytest.param("qwen2_moe", {}, {}, TENSOR, [LINEAR, ROUTED], id="experts cut, and a shared one"),
        pytest.param("mixtral", {}, {"format": "gptq"}, EXPERT, [LINEAR, ROUTED], id="experts spread"),
        pytest.param("qwen3_moe", {}, {"size": "5bpw"}, TENSOR, [LINEAR, ROUTED, VOCABULARY], id="experts at a size"),
    ],
)
def test_our_checkpoints(vllm, tmp_path, family, settings, options, parallel, methods):
    folder = checkpoint(tmp_path, family, settings, **options)
    assert_agrees(*vllm(folder, PROMPTS, quantization=METHOD, **parallel), load(folder), methods)


@pytest.mark.parametrize("name", ["autoawq-qwen2-bias", "llmcompressor-llama-asym", "llmcompressor-llama-sym"])
def test_other_tools_checkpoints(vllm, shared, tmp_path, name):
    others = shutil.ignore_patterns("expected.*")  # vLLM would load those too
    folder = shutil.copytree(shared / "checkpoints" / name, tmp_path / name, ignore=others)
    assert_agrees(*vllm(folder, PROMPTS, quantization=METHOD), load(folder))


def test_gptqs_own_file_says_how_zero_points_are_stored(vllm, tmp_path):
    folder = checkpoint(tmp_path, format="gptq", bits=3)
    with editing_json(folder / "config.json") as config:
        (folder / "quantize_config.json").write_text(json.dumps(config["quantization_config"]))
        del config["quantization_config"]["format"], config["quantization_config"]["checkpoint_format"]
    assert_agrees(*vllm(folder, PROMPTS, quantization=METHOD), load(folder))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["awq", "gptq", "compressed-tensors"])
def test_experts_that_it_cant_take_run_on_vllms_kernels(vllm, tmp_path, format):
    folder = checkpoint(tmp_path, "qwen3_moe", format=format)
    found, log = vllm(folder, PROMPTS, quantization=METHOD, enable_lora=True, enforce_eager=True)
    assert_agrees(found, log, load(folder))
    assert log.count("awq leaves experts to vLLM's own kernels") == 1


def ordered(tmp_path):
    """GPTQ in activation order. The layers that read one input have one order."""
    folder = checkpoint(tmp_path, format="gptq", group_size=32)
    with editing_tensors(folder) as tensors:
        for key in [key for key in tensors if key.endswith("g_idx")]:
            order = torch.randperm(len(tensors[key]), generator=torch.Generator().manual_seed(0))
            tensors[key] = tensors[key][order]
    return folder


def test_activation_order_runs_on_one_rank_and_is_never_ignored(vllm, tmp_path):
    folder = ordered(tmp_path)
    found, log = vllm(folder, PROMPTS, quantization=METHOD)
    assert found is None and "its config says that it hasn't" in log
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["desc_act"] = True
    assert_agrees(*vllm(folder, PROMPTS, quantization=METHOD), load(folder))
    _, log = vllm(folder, PROMPTS, quantization=METHOD, **TENSOR)
    assert "awq leaves o_proj to vLLM's own kernels. Its inputs are split over ranks" in log


@pytest.mark.parametrize("mode", ["auto", "layerwise"])
def test_reloaded_weights_take_the_old_ones_place(vllm, environment, monkeypatch, tmp_path, mode):
    monkeypatch.setitem(environment, "VLLM_RELOAD_MODE", mode)
    first = checkpoint(tmp_path / "first", "qwen3_moe", head_bits=4)
    second = checkpoint(tmp_path / "second", "qwen3_moe", head_bits=4)
    with editing_tensors(second) as tensors:
        tensors |= {key: tensor.flip(0) for key, tensor in tensors.items() if key.endswith(("packed", "scale"))}
    assert relative_error(logits(load(second)), logits(load(first))) > 0.5
    found, log = vllm(first, PROMPTS, quantization=METHOD, reload=second)
    assert_agrees(found, log, load(second), [LINEAR, ROUTED, VOCABULARY])
    assert not found["has_moved"]


def test_lora(vllm, tmp_path):
    peft, folder = pytest.importorskip("peft"), checkpoint(tmp_path)
    adapted = peft.get_peft_model(
        load(folder).model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    assert relative_error(logits(adapted), logits(load(folder))) > 0.1
    assert_agrees(*vllm(folder, PROMPTS, quantization=METHOD, enable_lora=True, adapter=tmp_path / "adapter"), adapted)


def test_compiled(vllm, tmp_path):
    folder = checkpoint(tmp_path, "qwen3_moe", head_bits=4)
    found, log = vllm(folder, PROMPTS, quantization=METHOD, enforce_eager=False)
    assert_agrees(found, log, load(folder), [LINEAR, ROUTED, VOCABULARY])


@pytest.fixture
def nothing_compiled(environment, monkeypatch, tmp_path):
    for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setitem(environment, name, str(tmp_path / name))


@pytest.mark.usefixtures("nothing_compiled")
@pytest.mark.parametrize(("family", "takes_norms"), [("llama", True), ("qwen3", True), ("gemma", False)])
def test_the_compiled_graph_gives_awq_the_ops_beside_its_matmuls(vllm, tmp_path, family, takes_norms):
    folder = checkpoint(tmp_path, family)
    found, log = vllm(folder, PROMPTS, quantization=METHOD, enforce_eager=False)
    assert_agrees(found, log, load(folder), [LINEAR])
    if "Using Transformers modeling backend" in log:
        pytest.skip("this vLLM has no model of its own for the family, and takes no pass for the other kind")
    assert "awq fuses the gates" in log
    assert ("awq runs the norms" in log) == takes_norms  # Gemma's have a wider weight


@pytest.mark.usefixtures("nothing_compiled")
@pytest.mark.parametrize("parallel", [{}, TENSOR], ids=["one rank", "two"])
def test_a_second_start_takes_the_fused_graph_from_vllms_cache(vllm, tmp_path, parallel):
    folder = checkpoint(tmp_path, "qwen3")
    for is_first in (True, False):
        found, log = vllm(folder, PROMPTS, quantization=METHOD, enforce_eager=False, **parallel)
        assert_agrees(found, log, load(folder))
        assert ("awq fuses the gates" in log) == is_first


def test_without_the_flag_awq_is_not_even_imported(vllm, tmp_path):
    source = save_tiny(tmp_path / "source", model := tiny_model(**SIZES).half())
    found, log = vllm(source, PROMPTS)
    assert_agrees(found, log, model.float(), [])
    assert not found["has_awq"]


def test_a_format_of_awqs_own_is_refused_by_name(vllm, tmp_path):
    found, log = vllm(checkpoint(tmp_path, scheme="w4a8"), PROMPTS, quantization=METHOD)
    assert found is None and "Run it with `awq serve`" in log


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "gptq"},
        {"format": "gptq", "bits": 8},
        *({"bits": n, "format": "compressed-tensors"} for n in (2, 3, 4, 5, 6, 8)),
    ],
    ids=str,
)
def test_stock_vllm_loads_what_the_manual_says(vllm, tmp_path, options):
    folder = checkpoint(tmp_path, **options)
    found, log = vllm(folder, PROMPTS, enforce_eager=True)
    if options.get("bits", 4) not in (4, 8) and version("vllm").startswith("0.26."):
        assert found is None and "Asymmetric quantization not supported" in log
    else:
        assert_agrees(found, log, load(folder), [])
