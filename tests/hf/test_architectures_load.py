"""Other tools' checkpoints of many architectures and formats, against transformers' reading of the same weights."""

import copy

import pytest
import torch
from support.checkpoints import editing_tensors, logits, read_tensors, relative_error
from support.foreign import by_transformers, model_of, twins, typical_error
from support.tiny import save_tiny

from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError
from awq.formats import COMPRESSED, GEMV, GEMV_FAST
from awq.hf.load import load_model
from awq.hf.skeleton import build_skeleton
from awq.hf.weights import Weights
from awq.modules.experts import QuantExperts
from awq.ops.dispatch import slow_calls

RENAMED = ["gpt2", "gpt_neox", "mixtral", "qwen2_moe", "deepseek_v3", "llava", "gemma3"]
# The names are AutoAWQ's: the activation, and the layer that reads it.
SCALED = {
    "bloom": ("transformer.h.1.mlp", "gelu_impl", "dense_4h_to_h"),
    "falcon": ("transformer.h.1.mlp", "act", "dense_4h_to_h"),
    "gpt_bigcode": ("transformer.h.1.mlp", "act", "c_proj"),
    "gpt_neox": ("gpt_neox.layers.1.mlp", "act", "dense_4h_to_h"),
    "gptj": ("transformer.h.1.mlp", "act", "fc_out"),
    "mpt": ("transformer.blocks.1.ffn", "act", "down_proj"),
    "starcoder2": ("model.layers.1.mlp", "act", "c_proj"),
}


def load(folder, device="cpu"):
    return load_model(Checkpoint(folder), device, "fastest")


def assert_same_logits(model, dense, model_type="llama"):
    slow_before = slow_calls()
    found, expected = logits(model), logits(by_transformers(dense, model_type))
    if model.dtype == torch.float32:
        assert relative_error(found, expected) < 1e-4
    assert typical_error(found, expected) < 1e-2
    assert slow_calls() == slow_before


def assert_writes_back(model, folder):
    written = model.disk_names.to_disk(model.state_dict())
    for key, stored in read_tensors(folder).items():
        assert torch.equal(written.pop(key).cpu(), stored), key
    assert all("lm_head" in key for key in written)  # tied, and so not stored


@pytest.mark.parametrize("model_type", RENAMED)
def test_renamed_and_merged_tensors_load_and_lead_back(tmp_path, model_type, device):
    packed, dense = twins(tmp_path, model_type)
    model = load(packed, device)
    assert_same_logits(model, dense, model_type)
    assert any(isinstance(part, QuantExperts) for part in model.modules()) == ("experts" in str(read_tensors(dense)))
    if device == "cpu":
        assert_writes_back(model, packed)
        assert_same_logits(model := load(dense), dense, model_type)
        assert_writes_back(model, dense)


@pytest.mark.parametrize("model_type", SCALED)
def test_activation_scales_divide_the_activation(tmp_path, model_type, device):
    packed, dense = twins(tmp_path, model_type)
    mlp, activation, layer = SCALED[model_type]
    with editing_tensors(dense) as whole, editing_tensors(packed) as tensors:
        weight = whole[f"{mlp}.{layer}.weight"]
        tensors[f"{mlp}.{activation}.scales"] = scales = torch.linspace(0.25, 2, weight.shape[1]).half()
        weight /= scales
    assert_same_logits(load(packed, device), dense)
    with editing_tensors(packed) as tensors:
        tensors[f"{mlp}.{activation}.scales"][3] = 0
    with pytest.raises(CheckpointError, match=f"a zero in {mlp}.{activation}.scales"):
        load(packed, device)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize(
    "settings",
    [
        {"format": GEMV},
        {"format": GEMV_FAST, "group_size": 64},
        {"format": COMPRESSED, "group_size": -1, "scale_dtype": torch.bfloat16},
        {"format": COMPRESSED, "ordered": True},
        {"format": COMPRESSED, "symmetric": True, "ordered": True, "scale_dtype": torch.float32},
    ],
    ids=["gemv", "gemv-fast", "per-channel", "ordered", "symmetric-ordered-fp32"],
)
def test_every_format_runs_on_the_kernels(tmp_path, model_type, settings, device):
    packed, dense = twins(tmp_path, model_type, **settings)
    model = load(packed, device)
    assert_same_logits(model, dense)
    assert_writes_back(copy.deepcopy(model).cpu() if device == "cpu" else load(packed).to(device), packed)


def test_tables_of_numbers_load_in_either_width(tmp_path):
    packed, dense = twins(tmp_path, format=COMPRESSED, ordered=True)
    with editing_tensors(packed) as tensors:
        tensors.update({key: tensor.int() for key, tensor in tensors.items() if key.endswith("weight_shape")})
        tensors.update({key: tensor.long() for key, tensor in tensors.items() if key.endswith("weight_g_idx")})
    assert_same_logits(load(packed), dense)


def test_experts_with_fp32_scales_are_grouped(tmp_path):
    packed, dense = twins(tmp_path, "mixtral", COMPRESSED, scale_dtype=torch.float32)
    model = load(packed)
    assert any(isinstance(part, QuantExperts) for part in model.modules())
    assert_same_logits(model, dense)
    assert_writes_back(model, packed)


@pytest.mark.parametrize("packed", [True, False])
def test_a_missing_or_extra_expert_is_named_as_it_is_on_disk(tmp_path, packed):
    folder = twins(tmp_path, "mixtral")[not packed]
    key = "model.layers.1.block_sparse_moe.experts.{}.w3." + ("qweight" if packed else "weight")
    with editing_tensors(folder) as tensors:
        tensors[key.format(11)] = tensors.pop(key.format(10))
    with pytest.raises(CheckpointError, match=f"lacks the tensor {key.format(10)}, and holds {key.format(11)}"):
        load(folder)


def test_a_block_is_read_alone_and_the_skeleton_stays_empty(tmp_path):
    model = model_of("mixtral")
    checkpoint = Checkpoint(save_tiny(tmp_path, model))
    skeleton = build_skeleton(checkpoint, torch.float32)
    weights = Weights(checkpoint, skeleton)
    block = weights.load("model.layers.1", "cpu", torch.bfloat16)
    torch.testing.assert_close(block.state_dict(), model.model.layers[1].bfloat16().state_dict(), rtol=0, atol=0)
    assert block.self_attn.config is skeleton.config
    assert all(parameter.is_meta for parameter in skeleton.parameters())
    assert weights.keys("model.layers.1") == [f"model.layers.1.{key}" for key in block.state_dict()]
    ends = weights.load("", "cpu", without=["model.layers"])
    assert [key for key, tensor in ends.state_dict().items() if tensor.is_meta] == weights.keys("model.layers")
