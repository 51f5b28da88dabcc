import pytest
import torch
from support.architectures import build
from support.checkpoints import load, logits, read_tensors, relative_error
from support.runs import quantize_folder
from support.tiny import tiny_model

from awq.errors import InputError
from awq.quantize.options import Options
from awq.quantize.planner import make_plan
from awq.quantize.units import ROUTER


@pytest.mark.parametrize(("hidden", "inner", "size"), [(128, 256, 128), (128, 192, 64), (96, 128, 32)])
def test_the_default_group_size_is_the_largest_that_fits(hidden, inner, size):
    model = tiny_model(hidden_size=hidden, intermediate_size=inner, head_dim=32)
    assert make_plan(model, Options()).config.spec.group_size == size


def test_a_small_layer_does_not_force_small_groups_on_the_rest():
    model = tiny_model()
    model.model.layers[0].small = torch.nn.Linear(32, 8)
    plan = make_plan(model, Options())
    assert (plan.config.spec.group_size, list(plan.skipped)) == (64, ["model.layers.0.small"])


@pytest.mark.parametrize(
    ("sizes", "config", "message"),
    [
        (
            {},
            Options(group_size=128),
            "128 doesn't divide the 64 inputs of model.layers.0.self_attn.q_proj.*64, 32, or -1",
        ),
        ({"hidden_size": 72, "intermediate_size": 72, "head_dim": 18}, Options(), "Use a group size of -1"),
        (
            {"hidden_size": 36, "intermediate_size": 36, "head_dim": 6, "num_attention_heads": 2},
            Options(group_size=-1),
            "no layer",
        ),
        ({}, Options(skipped=("gate",)), "'gate', which names no module"),
        ({}, Options(skipped=("layers",)), "no layer to quantize"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(sizes, config, message):
    with pytest.raises(InputError, match=message):
        make_plan(tiny_model(**sizes), config)


def test_a_skip_list_matches_whole_parts_of_names():
    skipped = make_plan(tiny_model(num_hidden_layers=11), Options(skipped=("layers.1", "lm_head"))).skipped
    assert len(skipped) == 7 and all(name.startswith("model.layers.1.") for name in skipped)


def test_routers_stay_whole_and_experts_go_together():
    plan = make_plan(build("qwen3_moe"), Options(skipped=("gate", "layers.0.mlp.experts.3.down_proj")))
    assert [name for name in plan.units if "mlp" in name] == ["model.layers.1.mlp.experts"]
    assert plan.skipped["model.layers.1.mlp.gate"] == ROUTER and plan.fixed == ("model.layers.0.mlp.experts",)


def test_skipped_layers_are_saved_untouched_and_the_size_is_as_predicted(source, tmp_path):
    skipped = ("k_proj", "layers.0.mlp.up_proj")
    result = quantize_folder(source, tmp_path, skipped=skipped)
    original, saved = read_tensors(source), read_tensors(tmp_path)
    whole = sorted(name for name in saved if name.endswith("_proj.weight"))
    assert len(whole) == 3 and all(torch.equal(saved[name], original[name]) for name in whole)
    assert sorted(f"{name}.weight" for name in result.skipped) == whole
    assert relative_error(logits(load(tmp_path)), logits(tiny_model())) < 0.4
    plan = make_plan(tiny_model(), Options(skipped=skipped))
    assert result.quantized_bytes <= plan.quantized_bytes() <= 1.01 * result.quantized_bytes
