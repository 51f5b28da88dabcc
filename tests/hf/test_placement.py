import copy

import pytest
import torch
from support.checkpoints import logits, relative_error
from support.foreign import twins, typical_error
from support.tiny import tiny_model, token_ids

from awq.checkpoint.reader import Checkpoint
from awq.errors import AWQError, InputError
from awq.hf.load import load_model
from awq.modules.quant_linear import QuantLinear
from awq.ops.dispatch import slow_calls

BLOCKS = [f"model.layers.{index}" for index in range(4)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny_model(num_hidden_layers=4, tie_word_embeddings=True)
    return twins(tmp_path_factory.mktemp("placement"), model=model)[0]


@pytest.fixture(scope="module")
def expected(folder):
    return logits(load(folder, "cpu"))


def load(folder, device_map, **options):
    return load_model(Checkpoint(folder), device_map, "fastest", **options)


def generated(model):
    return model.generate(token_ids(2, 8).to(model.device), max_new_tokens=4, min_new_tokens=4, do_sample=False).cpu()


def kind_of(model, name):
    return model.get_submodule(name).input_layernorm.weight.device.type


def test_blocks_on_disk_are_read_for_each_call(folder, expected):
    model = load(folder, {"": "cpu", BLOCKS[0]: "disk", BLOCKS[2]: "disk", "lm_head": "disk"})
    torch.testing.assert_close(logits(model), expected)
    assert torch.equal(generated(model), generated(load(folder, "cpu")))
    assert [kind_of(model, name) for name in BLOCKS] == ["meta", "cpu", "meta", "cpu"]
    assert (model.hf_device_map[BLOCKS[2]], model.hf_device_map["lm_head"]) == ("disk", "cpu")
    with pytest.raises(AWQError, match=f"{BLOCKS[0]} was left on disk"):
        model.state_dict()


def test_max_memory_is_kept(folder, expected):
    model = load(folder, "auto", max_memory={"cpu": "120KB"})
    assert [model.hf_device_map[name] for name in BLOCKS] == ["cpu", "cpu", "disk", "disk"]
    assert sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta) <= 120_000
    torch.testing.assert_close(logits(model), expected)
    assert not hasattr(load(folder, "balanced", max_memory={"cpu": "1GiB"}), "hf_device_map")


@pytest.mark.parametrize(
    ("device_map", "max_memory", "message"),
    [
        ({"model": "cpu"}, None, "no device for lm_head"),
        ({"": "cpu", "model.layers.9": "cpu"}, None, "'model.layers.9', which is not a module"),
        ({"": "cpu", "model.layers.1.mlp": "disk"}, None, "splits model.layers.1"),
        ({"": "tpu"}, None, "not a device"),
        ({"": 99}, None, "no cuda:99"),
        ("everywhere", None, "not a device"),
        ("auto", {"cpu": "plenty"}, "number of bytes"),
        ("auto", "8GB", "must be a dictionary"),
    ],
)
def test_a_wrong_map_is_refused(folder, device_map, max_memory, message):
    with pytest.raises(InputError, match=message):
        load(folder, device_map, max_memory=max_memory)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize("rest", [0, "cpu"])
def test_each_part_runs_on_its_own_devices_kernels(tmp_path, model_type, rest):
    folder, _ = twins(tmp_path, model_type)
    expected, slow_before = logits(load(folder, "cpu")), slow_calls()
    model = load(folder, {"": rest, BLOCKS[0]: "cuda:0", BLOCKS[1]: "cpu"})
    assert [kind_of(model, name) for name in BLOCKS[:2]] == ["cuda", "cpu"]
    assert typical_error(logits(model), expected) < 1e-2
    assert model(token_ids(1, 8).cuda()).logits.is_cuda
    assert generated(model).shape == (2, 12)
    for device in ("cuda", "cpu"):
        assert typical_error(logits(model.to(device)), expected) < 1e-2
    assert slow_calls() == slow_before


@pytest.mark.gpu
def test_a_small_gpu_overflows_to_the_cpu_and_then_the_disk(folder, expected):
    model = load(folder, "auto", max_memory={"cpu": "30KB", 0: "80KB"})
    assert [model.hf_device_map[name] for name in BLOCKS] == [0, 0, "cpu", "disk"]
    assert relative_error(logits(model), expected) < 1e-2
    assert generated(model).shape == (2, 12)
    assert not hasattr(load(folder, "auto"), "hf_device_map")


@pytest.mark.gpu
def test_a_layer_that_accelerate_moved_raw_is_repacked(folder, expected):
    accelerate = pytest.importorskip("accelerate")
    model = load_model(Checkpoint(folder), "cpu", torch.float16)
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), torch.device("cuda", 0))
    with torch.no_grad():
        found = offloaded(token_ids(4, 32, seed=1).cuda()).logits.float().cpu()
    assert all(layer.packed.is_cuda for layer in offloaded.modules() if isinstance(layer, QuantLinear))
    assert relative_error(found, expected) < 1e-2
