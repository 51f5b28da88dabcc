"""Sources other than a 16-bit causal language model, and the flags that say how to open one."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.architectures import UNUSUAL_MIXTURES
from support.checkpoints import editing_json, editing_tensors, load, logits, read_tensors, relative_error
from support.engines import mixture_model
from support.tiny import save_tiny, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from awq import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError
from awq.hf.text.tokenizer import load_tokenizer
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


def assert_quantized_alike(quantize, *sources):
    one, other = (source.with_name(f"{source.name}-awq") for source in sources)
    assert [quantize(*folders)[0] for folders in zip(sources, (one, other), strict=True)] == [0, 0]
    for name in ("model.safetensors", "config.json"):
        assert (one / name).read_bytes() == (other / name).read_bytes()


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
    assert_quantized_alike(quantize, release, copy)
    original = logits(AutoAWQForCausalLM.from_pretrained(release, torch_dtype=torch.float32))
    assert torch.equal(original, logits(AutoAWQForCausalLM.from_pretrained(copy, torch_dtype=torch.float32)))
    assert relative_error(logits(load(tmp_path / "release-awq")), original) < 0.5
    assert quantize(copy, release, "--overwrite")[0] == 1  # it is an original


@pytest.mark.parametrize(
    "scales", [None, torch.ones(5, 5), torch.ones(2, 2, dtype=torch.int32)], ids=["none", "misshapen", "integers"]
)
def test_fp8_scales_that_do_not_fit_are_refused(tmp_path, scales):
    to_fp8(save_tiny(tmp_path, tiny_model().bfloat16()))
    with editing_tensors(tmp_path) as tensors:
        del tensors[name := "model.layers.0.self_attn.q_proj.weight_scale_inv"]
        tensors.update({} if scales is None else {name: scales})
    with pytest.raises(CheckpointError, match=r"q_proj\.weight in FP8, with no scales"):
        Checkpoint(tmp_path).tensors()


def random_fp4(*shape):
    """Bytes of two codes, exponents for each 32 values, and the values, as the MX specification defines them."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, shape, generator=generator)
    exponents = torch.randint(119, 123, (*shape[:-1], shape[-1] // 32), generator=generator)
    sign, exponent, mantissa = 1 - 2 * (codes >> 3), codes >> 1 & 3, codes & 1
    values = sign * torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    values = values * 2.0 ** (exponents - 127).repeat_interleave(32, -1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte(), exponents.byte(), values.bfloat16()


@pytest.mark.parametrize(
    ("settings", "codes", "scales"),
    [(BLOCKS, "weight", "scale"), ({**COMPRESSED, "format": "mxfp4-pack-quantized"}, "weight_packed", "weight_scale")],
    ids=["deepseek", "compressed-tensors"],
)
def test_mxfp4_is_read_as_the_values_that_it_stands_for(tmp_path, settings, codes, scales):
    packed, exponents, values = random_fp4(24, 96)
    if codes == "weight":
        packed, exponents = packed.view(torch.int8), exponents.view(getattr(torch, "float8_e8m0fnu", torch.uint8))
    save_file({f"w1.{codes}": packed, f"w1.{scales}": exponents}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    ((name, tensor),) = Checkpoint(tmp_path).tensors().items()
    assert name == "w1.weight" and torch.equal(tensor.read(), values)


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 calls these experts otherwise")
def test_gpt_oss_in_mxfp4_quantizes_as_its_16_bit_copy_would(quantize, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    release = save_tiny(tmp_path / "release", tiny_model("gpt_oss", **UNUSUAL_MIXTURES["gpt_oss"]).bfloat16())
    copy = shutil.copytree(release, tmp_path / "copy")
    with editing_tensors(release) as packed, editing_tensors(copy) as dense:
        for name in (name for name in dense if name.endswith("_proj")):
            codes, exponents, _ = random_fp4(*packed.pop(name).mT.shape)
            packed.update({f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": exponents})
            dense[name] = convert_moe_packed_tensors(packed[f"{name}_blocks"], exponents)
    with editing_json(release / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    assert_quantized_alike(quantize, release, copy)


@pytest.fixture
def adapter(source, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source), settings)
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", model


def test_an_adapter_alone_is_merged_into_its_base(quantize, adapter, source, tmp_path):
    folder, tuned = adapter
    merged = AutoAWQForCausalLM.from_pretrained(folder)
    assert relative_error(logits(merged), logits(tuned)) < 1e-5 < relative_error(logits(merged), logits(tiny_model()))
    beside = shutil.copytree(source, tmp_path / "beside")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copy(folder / name, beside)
    assert_quantized_alike(quantize, folder, beside)
    assert (tmp_path / "adapter-awq" / "README.adapter.md").read_bytes() == (folder / "README.md").read_bytes()
    assert not (tmp_path / "adapter-awq" / "adapter_config.json").exists()


def test_an_adapters_tokenizer_replaces_that_of_its_base(quantize, adapter, tmp_path):
    tiny_tokenizer(adds_bos=True).save_pretrained(adapter[0])
    assert quantize(adapter[0], tmp_path / "out")[0] == 0
    assert load_tokenizer(Checkpoint(tmp_path / "out")).encode("a")[0] == 1


@pytest.mark.parametrize("base", [None, 7, "", "no/such/folder", "ADAPTER", "a" * 5000], ids=lambda base: str(base)[:9])
def test_an_adapter_with_no_base_at_hand_is_told_what_to_set(refused, tmp_path, base):
    settings = {"base_model_name_or_path": str(tmp_path) if base == "ADAPTER" else base}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    assert "Set base_model_name_or_path" in refused("quantize", tmp_path, "--dry-run")


def test_an_adapter_from_the_hub_may_not_name_a_folder(refused, adapter, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: adapter[0])
    assert "from the hub may not name" in refused("quantize", "owner/adapter", "--dry-run")


@pytest.mark.parametrize("given", ["", "model.GGUF"])
def test_a_gguf_source_is_told_where_its_original_is_named(refused, tmp_path, given):
    (tmp_path / "model.GGUF").write_bytes(b"GGUF")
    assert "base_model" in refused("quantize", tmp_path / given, "--dry-run")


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
