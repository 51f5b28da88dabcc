"""Sources other than a 16-bit causal language model, and the flags that say how to open one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import editing_json, editing_tensors, load, logits, read_tensors, relative_error
from support.engines import mixture_model
from support.tiny import save_tiny, tiny_model, tiny_tokenizer
from transformers import AutoModel, AutoModelForSequenceClassification

from awq import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError
from awq.support.messages import inert

BLOCK = [48, 32]  # which divides no matrix's rows
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
# The settings, the scales' suffix, and the rows and columns that share one, where None is all.
LAYOUTS = {
    "blocks": (BLOCKS, "_scale_inv", BLOCK),
    "whole": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", [None, None]),
    "rows": ({"quant_method": "fbgemm_fp8"}, "_scale", [1, None]),
    "compressed rows": ({**COMPRESSED, "config_groups": {"a": {"weights": {"type": "float"}}}}, "_scale", [1, None]),
    "compressed blocks": (
        {**COMPRESSED, "config_groups": {"a": {"weights": {"block_structure": BLOCK}}}},
        "_scale",
        BLOCK,
    ),
}


def to_fp8(folder, layout="blocks"):
    """Rounds the blocks' matrices, with scales that differ widely. Returns the tensors that the files stand for."""
    settings, suffix, block = LAYOUTS[layout]
    meant, generator = read_tensors(folder), torch.Generator().manual_seed(0)
    with editing_tensors(folder) as tensors:
        for name in (name for name in meant if name.endswith("_proj.weight")):
            rows, columns = (
                torch.arange(size) // (step or size) for size, step in zip(meant[name].shape, block, strict=True)
            )
            scales = (1 + 7 * torch.rand(rows[-1] + 1, columns[-1] + 1, generator=generator)) / 200
            tensors[name] = (meant[name] / scales[rows][:, columns]).to(torch.float8_e4m3fn)
            meant[name] = (tensors[name].float() * scales[rows][:, columns]).to(meant[name].dtype)
            tensors[name + suffix] = scales.reshape(()) if layout == "whole" else scales
            tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(())
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = settings
    return meant


@pytest.fixture
def quantize(awq, text_file):
    quickly = ["--calib", text_file, "--samples", 2, "--seq-len", 32, "--effort", "fast", "--device", "cpu"]
    return lambda *arguments: awq("quantize", *arguments, *quickly)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_is_read_as_the_values_that_it_stands_for(tmp_path, layout, dtype):
    meant = to_fp8(save_tiny(tmp_path, tiny_model().to(dtype)), layout)
    found = {name: tensor.read() for name, tensor in Checkpoint(tmp_path).tensors().items()}
    torch.testing.assert_close(found, meant, rtol=0, atol=0)


def test_fp8_experts_in_one_tensor_have_scales_for_each(tmp_path):
    codes, scales = torch.randn(3, 50, 40).to(torch.float8_e4m3fn), torch.rand(3, 2, 2)
    save_file({"experts.down_proj": codes, "experts.down_proj_scale_inv": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": BLOCKS}))
    ((name, tensor),) = Checkpoint(tmp_path).tensors().items()
    expected = codes.float() * scales[:, torch.arange(50) // 48][:, :, torch.arange(40) // 32]
    assert name == "experts.down_proj" and torch.equal(tensor.read(), expected.bfloat16())


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_an_fp8_release_quantizes_as_its_16_bit_copy_would(quantize, tmp_path, model_type):
    release = save_tiny(tmp_path / "release", mixture_model(model_type).bfloat16())
    copy = shutil.copytree(release, tmp_path / "copy")
    with editing_tensors(copy) as tensors:
        tensors.update(to_fp8(release))
    assert [quantize(source, tmp_path / f"{source.name}-awq")[0] for source in (release, copy)] == [0, 0]
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "release-awq" / name).read_bytes() == (tmp_path / "copy-awq" / name).read_bytes()
    original = logits(AutoAWQForCausalLM.from_pretrained(release, torch_dtype=torch.float32))
    assert torch.equal(original, logits(AutoAWQForCausalLM.from_pretrained(copy, torch_dtype=torch.float32)))
    assert relative_error(logits(load(tmp_path / "release-awq")), original) < 0.5
    assert quantize(copy, release, "--overwrite")[0] == 1  # it is an original


@pytest.mark.parametrize(
    "scales", [None, torch.ones(5, 5), torch.ones(2, 2, dtype=torch.uint8)], ids=["none", "misshapen", "integers"]
)
def test_fp8_scales_that_do_not_fit_are_refused(tmp_path, scales):
    to_fp8(save_tiny(tmp_path, tiny_model().bfloat16()))
    with editing_tensors(tmp_path) as tensors:
        del tensors[name := "model.layers.0.self_attn.q_proj.weight_scale_inv"]
        tensors.update({} if scales is None else {name: scales})
    with pytest.raises(CheckpointError, match=r"q_proj\.weight in FP8, with no scales"):
        Checkpoint(tmp_path).tensors()


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSequenceClassification])
def test_a_sound_model_of_another_kind_is_not_called_damaged(quantize, tmp_path, auto):
    model = auto.from_config(tiny_model().config)
    status, _, log = quantize(save_tiny(tmp_path / "model", model), tmp_path / "out")
    assert status == 1 and f"holds a {type(model).__name__}" in log and "damaged" not in log


def test_an_adapter_alone_is_told_how_to_be_merged(refused, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "To have it merged in" in refused("quantize", tmp_path, "--dry-run")


def test_ignored_layers_stay_dense(quantize, awq, source, tmp_path):
    assert quantize(source, tmp_path / "out", "--ignore", "down_proj", "--ignore", "layers.0.self_attn")[0] == 0
    quantized = {name.removesuffix(".qweight") for name in read_tensors(tmp_path / "out") if name.endswith(".qweight")}
    assert len(quantized) == 14 - 2 - 4 and not any("down_proj" in name or "0.self_attn" in name for name in quantized)
    assert "down_proj" in awq("quantize", source, "--dry-run", "--ignore", "down_proj")[1]


def test_an_unquantized_model_answers_as_in_transformers(awq, source, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, answer, log = awq("generate", source, "--prompt", "a river", "--max-new-tokens", 9)
    tokenizer = tiny_tokenizer()
    tokens = tiny_model().generate(torch.tensor([tokenizer.encode("a river")]), max_new_tokens=9)[0, 7:]
    assert (status, answer) == (0, inert(tokenizer.decode(tokens, skip_special_tokens=True).replace("\r", "")) + "\n")
    assert "isn't quantized" in log and "slower loop" not in log


@pytest.mark.parametrize("command", ["quantize", "generate --prompt a", "chat", "convert OUT --format dense", "eval"])
def test_a_revision_reaches_the_hub(refused, source, text_file, tmp_path, monkeypatch, command):
    def download(name, revision=None, **_):
        raise OSError(f"asked for {revision}")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    name, *rest = command.replace("OUT", str(tmp_path / "out")).split()
    first = {"quantize": ["--dry-run"], "eval": [source, "--text", text_file, "--reference"]}.get(name, [])
    assert "asked for v2" in refused(name, *first, "owner/model", *rest, "--revision", "v2")
