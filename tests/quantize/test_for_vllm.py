"""What vLLM's loaders need of a checkpoint, by their source in 0.36."""

import pytest
import torch
from support.checkpoints import load, logits, quantized_model, read_tensors
from support.foreign import model_of, twins
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from awq.checkpoint.reader import Checkpoint
from awq.cli import main
from awq.errors import InputError
from awq.quantize.options import Options
from awq.quantize.planner import SERVED_DENSE, make_plan
from awq.quantize.sharding import allowed_sizes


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


def qwen(**changes):
    """It has Qwen2.5-7B's heads, and an MLP whose width is 37 times a power of two, as that one's is."""
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    with torch.device("meta"):
        config = AutoConfig.for_model("qwen2", num_hidden_layers=1, **sizes | changes)
        return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("changes", "options", "group_size", "sizes"),
    [
        ({}, {}, 128, [1, 2, 4]),
        ({"num_attention_heads": 56}, {}, 128, [1, 2, 4]),
        ({"num_attention_heads": 56}, {"tensor_parallel": 8}, 64, [1, 2, 4, 8]),
        ({"intermediate_size": 4864}, {}, 128, [1, 2]),
        ({"intermediate_size": 4864}, {"tensor_parallel": 4}, 64, [1, 2, 4]),
        ({"intermediate_size": 4864}, {"group_size": -1}, -1, [1, 2, 4]),
    ],
)
def test_groups_suit_the_tensor_parallel_size(changes, options, group_size, sizes):
    plan = make_plan(model := qwen(**changes), Options(**options))
    assert (plan.recipe.default.group_size, allowed_sizes(model.config, plan), plan.skipped) == (group_size, sizes, {})


def test_a_budget_chooses_smaller_groups_only_where_the_inputs_are_split():
    plan = make_plan(qwen(intermediate_size=4864), Options(size="6bpw", tensor_parallel=4))
    largest = {
        name.rpartition(".")[2]: max(spec.group_size for spec in specs if spec) for name, specs in plan.choices.items()
    }
    assert (largest["down_proj"], largest["up_proj"], largest["o_proj"]) == (64, 128, 128)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"tensor_parallel": 8}, "heads can't be split over 8 GPUs. Use a tensor-parallel size of 1, 2 or 4"),
        ({"intermediate_size": 4864}, {"tensor_parallel": 4, "group_size": 128}, "group size of 64, 32 or -1, or"),
        ({"intermediate_size": 4160}, {"tensor_parallel": 4}, "Groups of 32 don't divide the 4160 inputs"),
        ({}, {"tensor_parallel": 2, "scheme": "w4a8"}, "doesn't run this format"),
        ({}, {"tensor_parallel": 0}, "a number of GPUs"),
    ],
)
def test_a_size_that_cant_be_met_is_refused(changes, options, message):
    with pytest.raises(InputError, match=message):
        make_plan(qwen(**changes), Options(**options))


def test_the_card_and_the_dry_run_name_the_sizes(tmp_path, capsys):
    source = save_tiny(tmp_path / "source")
    assert main(["quantize", str(source), "--dry-run"]) == 0
    assert "Tensor parallel     1\n" in capsys.readouterr().out
    quantize_folder(source, tmp_path / "out", tensor_parallel=2)
    assert "| Tensor-parallel sizes | 1 or 2 |" in (tmp_path / "out" / "README.md").read_text()
    assert Checkpoint(tmp_path / "out").quant_config().spec.group_size == 32
