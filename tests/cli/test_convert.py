import json

import pytest
import torch
from support.checkpoints import contents, editing_json, editing_tensors, load, logits, read_tensors, relative_error
from support.foreign import by_transformers, twins

from awq.formats import COMPRESSED, GEMM, GEMV_FAST
from awq.quant.choices import W4A4

ARCHITECTURES = ["llama", "gpt2", "gpt_neox", "mixtral", "qwen2_moe", "llava"]


@pytest.fixture
def convert(awq):
    def run(folder, format):
        out = folder.with_name(f"{folder.name}.{format}")
        status, printed, logged = awq("convert", folder, out, "--format", format)
        assert (status, printed) == (0, ""), logged
        return out

    return run


def settings_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def assert_same_tensors(found, expected):
    torch.testing.assert_close(read_tensors(found), read_tensors(expected), rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_nothing_is_lost_there_and_back_or_to_dense(tmp_path, convert, model_type):
    packed, dense = twins(tmp_path, model_type)
    compressed = convert(packed, "compressed-tensors")
    assert settings_of(compressed)["quant_method"] == "compressed-tensors"
    assert_same_tensors(convert(compressed, "awq"), packed)
    unpacked = convert(compressed, "dense")
    assert_same_tensors(unpacked, dense)
    assert settings_of(unpacked) is None
    assert contents(unpacked).keys() == contents(dense).keys()


def test_transforms_are_folded_into_a_dense_model_and_fit_no_other_format(tmp_path, convert, refused):
    packed, dense = twins(tmp_path, format=W4A4)
    unpacked = convert(packed, "dense")
    torch.testing.assert_close(read_tensors(unpacked), read_tensors(dense))
    assert settings_of(unpacked) is None
    for format in ("awq", "compressed-tensors"):
        assert "can't hold the transforms" in refused("convert", packed, tmp_path / "out", "--format", format)


@pytest.mark.parametrize("model_type", [name for name in ARCHITECTURES if name != "gpt2"])  # it knows no Conv1D
def test_the_compressed_tensors_library_gives_our_logits(tmp_path, convert, model_type):
    pytest.importorskip("compressed_tensors")
    # transformers 5 drops the zero points of fused experts, so their names are tried on weights that have none.
    symmetric = model_type in ("mixtral", "qwen2_moe")
    packed, _ = twins(tmp_path, model_type, COMPRESSED if symmetric else GEMM, symmetric=symmetric)
    theirs = by_transformers(convert(packed, "compressed-tensors"), model_type)
    assert type(theirs.hf_quantizer).__module__.endswith("quantizer_compressed_tensors")
    assert relative_error(logits(theirs), logits(load(packed))) < 1e-5


@pytest.mark.parametrize("settings", [{"group_size": -1}, {"format": COMPRESSED, "symmetric": True}])
def test_the_library_reads_the_other_schemes_too(tmp_path, convert, settings):
    pytest.importorskip("compressed_tensors")
    packed, _ = twins(tmp_path, **settings)
    theirs = by_transformers(convert(packed, "compressed-tensors"))
    assert relative_error(logits(theirs), logits(load(packed))) < 1e-5


@pytest.mark.parametrize("name", ["llmcompressor-llama-asym", "llmcompressor-llama-sym"])
def test_llm_compressors_tensors_come_back_from_awq(shared, tmp_path, awq, convert, name):
    source, out = shared / "checkpoints" / name, tmp_path / "out"
    assert awq("convert", source, out, "--format", "awq")[0] == 0
    input_ids = torch.arange(24)[None]
    assert torch.equal(logits(load(out), input_ids), logits(load(source), input_ids))
    assert_same_tensors(convert(out, "compressed-tensors"), source)


def test_settings_in_the_text_config_are_not_left_behind(tmp_path, convert):
    packed, dense = twins(tmp_path, "llava")
    with editing_json(packed / "config.json") as config:
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
    unpacked = convert(packed, "dense")
    assert_same_tensors(unpacked, dense)
    assert "quantization_config" not in (unpacked / "config.json").read_text()


def test_gemv_fast_becomes_gemm(tmp_path, convert):
    fast, _ = twins(tmp_path / "fast", format=GEMV_FAST)
    converted = convert(fast, "awq")
    assert_same_tensors(converted, twins(tmp_path / "gemm")[0])
    assert settings_of(converted)["version"] == "gemm"


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "llava"])
def test_the_lists_of_skipped_layers_hold_as_vllm_matches_them(tmp_path, convert, model_type):
    """By substring for AWQ, and by equality for compressed-tensors, against the names on disk."""
    packed, _ = twins(tmp_path, model_type)
    tensors = read_tensors(packed)
    quantized = [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]
    matrices = [key.removesuffix(".weight") for key in tensors if key.endswith(".weight") and tensors[key].dim() == 2]
    whole = [name for name in matrices if "embed" not in name]
    skipped = settings_of(convert(packed, "awq"))["modules_to_not_convert"]
    ignored = settings_of(convert(packed, "compressed-tensors"))["ignore"]
    assert len(whole) > 1
    for name in (*quantized, *whole):
        assert any(entry in name for entry in skipped) == (name in whole and "lm_head" not in name), name
        assert (name in ignored) == (name in whole), name


def test_activation_order_stays_or_is_refused(tmp_path, convert, refused):
    packed, dense = twins(tmp_path, format=COMPRESSED, ordered=True, scale_dtype=torch.float32)
    assert_same_tensors(convert(packed, "compressed-tensors"), packed)
    assert_same_tensors(convert(packed, "dense"), dense)
    assert "can't hold activation order" in refused("convert", packed, tmp_path / "out", "--format", "awq")


def test_activation_scales_are_kept_folded_or_refused(tmp_path, convert, refused):
    packed, _ = twins(tmp_path, "starcoder2")
    with editing_tensors(packed) as tensors:
        tensors["model.layers.0.mlp.act.scales"] = torch.linspace(0.25, 2, 128)
    assert_same_tensors(convert(packed, "awq"), packed)
    assert relative_error(logits(by_transformers(convert(packed, "dense"))), logits(load(packed))) < 1e-5
    message = refused("convert", packed, tmp_path / "out", "--format", "compressed-tensors")
    assert "no place for model.layers.0.mlp.act.scales" in message


def test_a_wrong_source_or_output_changes_nothing(tmp_path, refused):
    packed, dense = twins(tmp_path)
    assert "not quantized" in refused("convert", dense, tmp_path / "out", "--format", "awq")
    assert "won't overwrite" in refused("convert", packed, dense, "--format", "dense", "--overwrite")
    assert "being converted" in refused("convert", packed, packed, "--format", "dense", "--overwrite")
    with editing_tensors(packed) as tensors:
        tensors["model.norm.weight"][0] = torch.nan  # among the last to be written
    assert "NaN" in refused("convert", packed, tmp_path / "out", "--format", "dense")
