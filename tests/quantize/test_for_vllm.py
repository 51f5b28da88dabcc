"""What vLLM's loaders need of a checkpoint, by their source in 0.36."""

import pytest
import torch
from support.checkpoints import load, logits, quantized_model, read_tensors
from support.foreign import model_of, twins
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model
from torch import nn

from awq.checkpoint.reader import Checkpoint
from awq.cli import main
from awq.errors import InputError
from awq.quantize.options import Options
from awq.quantize.planner import SERVED_DENSE, make_plan


def test_the_list_of_skipped_layers_is_never_empty(tmp_path):
    packed, _ = twins(tmp_path)
    assert not Checkpoint(packed).quant_config().recipe.skipped
    load(packed).save_quantized(tmp_path / "saved")
    load(packed).model.save_pretrained(tmp_path / "by transformers")
    assert main(["convert", str(packed), str(tmp_path / "converted"), "--format", "awq"]) == 0
    for name in ("saved", "by transformers", "converted"):
        assert Checkpoint(tmp_path / name).quant_config().recipe.skipped == ("lm_head",)


def test_what_it_always_builds_dense_stays_dense():
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].self_attn.indexer = nn.ModuleDict(
        {name: nn.Linear(64, 64) for name in ("wq_b", "wk", "weights_proj")}
    )
    expected = {f"model.layers.0.self_attn.indexer.{name}": SERVED_DENSE for name in ("wk", "weights_proj")}
    assert make_plan(model, Options()).skipped == expected


def test_experts_per_channel_are_stored_in_groups_with_the_same_weights(tmp_path):
    source = save_tiny(tmp_path / "source", model_of("qwen2_moe"))
    (model := quantized_model(source, {"q_group_size": -1})).save_quantized(tmp_path / "saved")
    torch.testing.assert_close(logits(load(tmp_path / "saved")), logits(model), rtol=1e-4, atol=1e-4)
    quantize_folder(source, tmp_path / "command", group_size=-1)
    packed, dense = twins(tmp_path, "qwen2_moe", group_size=-1)
    assert main(["convert", str(packed), str(tmp_path / "converted"), "--format", "awq"]) == 0
    assert main(["convert", str(tmp_path / "converted"), str(tmp_path / "back"), "--format", "dense"]) == 0
    torch.testing.assert_close(read_tensors(tmp_path / "back"), read_tensors(dense), rtol=0, atol=0)
    for name in ("saved", "command", "converted"):
        assert Checkpoint(tmp_path / name).quant_config().spec.group_size == 64 and load(tmp_path / name)
    with pytest.raises(InputError, match="none divides the 40 inputs"):
        make_plan(tiny_model("mixtral", intermediate_size=40), Options(group_size=-1))


@pytest.mark.parametrize("effort", ["fast", "best"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scales_have_the_models_type_and_either_type_holds_them(tmp_path, dtype, effort, device):
    source = save_tiny(tmp_path / "source", model_of("qwen2_moe").to(dtype))
    quantize_folder(source, tmp_path / "out", device, effort=effort)
    for format in ("compressed-tensors", "awq"):
        assert main(["convert", str(tmp_path / "out"), str(tmp_path / format), "--format", format]) == 0
    for name in ("out", "compressed-tensors", "awq"):
        floats = {key: tensor for key, tensor in read_tensors(tmp_path / name).items() if tensor.is_floating_point()}
        assert {tensor.dtype for tensor in floats.values()} == {dtype}
        assert all(torch.equal(scales.half().to(dtype), scales) for key, scales in floats.items() if "scale" in key)
