import copy
import pickle
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers
from support.architectures import UNUSUAL_MIXTURES
from support.engines import MIXTURES, mixture_model, quantize_experts, sparse_blocks
from support.expert_kinds import Mixture
from support.experts import assert_each_token_close, dense_stack, expected_outputs, random_experts, random_routing
from support.matmuls import assert_same_weight, normal
from support.tiny import tiny_model, token_ids
from support.torch_limits import needs_compile

from awq.errors import InputError
from awq.formats import COMPRESSED, GEMM
from awq.hf.experts import can_replace_experts
from awq.hf.install import replace_experts
from awq.modules.experts import NAMES, QuantExperts


def assert_holds(module, experts):
    for index, expert in enumerate(experts):
        for found, expected in zip(module.unpack(index), expert, strict=True):
            assert_same_weight(found.to("cpu"), expected)


def test_it_moves_and_holds_its_weights_once(device):
    experts = random_experts(3, 128, 256, 128)
    module = QuantExperts(iter(experts), 3, "gelu_tanh").to(device, torch.float16)
    assert sum(tensor.untyped_storage().nbytes() for tensor in module.buffers()) * 8 == 4.25 * 3 * 3 * 128 * 256
    inputs = normal(5, 128, dtype=torch.float16), *random_routing(5, 3, 2)
    y = module(*(tensor.to(device) for tensor in inputs)).cpu()
    assert_each_token_close(y, expected_outputs(*inputs, dense_stack(experts), "gelu_tanh"), torch.float16)
    assert_holds(module, experts)
    assert_holds(module.cpu(), experts)


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_buffers_that_were_moved_one_by_one_are_repacked(source, target):
    experts = random_experts(3, 128, 256, 128)
    module = QuantExperts(experts, 3).to(source)
    module.gate_up, module.down = module.gate_up.to(target), module.down.to(target)
    assert_holds(module, experts)
    inputs = normal(5, 128, dtype=torch.float16), *random_routing(5, 3, 2)
    y = module(*(tensor.to(target) for tensor in inputs)).cpu()
    assert_each_token_close(y, expected_outputs(*inputs, dense_stack(experts)), torch.float16)


@needs_compile
def test_torch_compile_keeps_it_in_one_graph(device):
    module = QuantExperts(random_experts(3, 64, 32, device=device), 3)
    inputs = normal(5, 64, dtype=torch.float16, device=device), *random_routing(5, 3, 2, device)
    assert torch.equal(torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs), module(*inputs))


@pytest.mark.parametrize("format", [GEMM, COMPRESSED])
def test_the_state_dict_has_each_experts_layers(device, format):
    experts, names = random_experts(2, 64, 32), ("w1", "w3", "w2")
    if format == COMPRESSED:  # its scales may have more bits than the kernels keep
        experts = [[replace(weight, scales=weight.scales.float() / 3) for weight in expert] for expert in experts]
    saved = QuantExperts(experts, 2, names=names, format=format).to(device).state_dict()
    expected = {
        f"{index}.{name}.{part}": tensor
        for index, expert in enumerate(experts)
        for name, weight in zip(names, expert, strict=True)
        for part, tensor in format.pack(weight).items()
    }
    torch.testing.assert_close(dict(saved), expected, rtol=0, atol=0, check_device=False)
    other = QuantExperts(experts[::-1], 2, names=names, format=format).to(device)
    other.load_state_dict(expected)
    assert_holds(other, experts)


def test_a_wrong_state_dict_is_refused_and_changes_nothing():
    experts = random_experts(2, 64, 32)
    module, good = QuantExperts(experts, 2), QuantExperts(experts[::-1], 2).state_dict()
    wrong = {
        r"Missing .*1\.up_proj\.scales": {key: value for key, value in good.items() if key != "1.up_proj.scales"},
        "where the model needs": QuantExperts(random_experts(2, 64, 64), 2).state_dict(),
        "qzeros": {**good, "1.down_proj.qzeros": torch.zeros(1)},
    }
    for message, state in wrong.items():
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state)
        assert_holds(module, experts)
    with pytest.raises(RuntimeError, match=r"Unexpected .*2\.up_proj"):
        module.load_state_dict({**good, "2.up_proj.scales": torch.zeros(1)})


@pytest.mark.parametrize(("activation", "names"), [("clamped_swiglu", NAMES), ("relu2", NAMES[1:])])
def test_biases_follow_the_module_and_lie_beside_each_layers_weight(device, activation, names):
    mixture = Mixture(activation, True, 2, 64, 32)
    module = QuantExperts(mixture.experts, 2, activation, biases=mixture.biases).to(device, torch.float16)
    saved = module.state_dict()
    expected = {
        f"{index}.{name}.{part}": tensor
        for index, expert in enumerate(mixture.experts)
        for name, weight, bias in zip(names, expert, mixture.biases, strict=True)
        for part, tensor in (GEMM.pack(weight) | {"bias": bias[index].half()}).items()
    }
    torch.testing.assert_close(dict(saved), expected, rtol=0, atol=0, check_device=False)
    safetensors.torch.save(saved)  # which refuses tensors that have gaps or share memory

    other = QuantExperts(mixture.experts[::-1], 2, activation, biases=[-bias for bias in mixture.biases]).to(device)
    other.load_state_dict(expected)
    inputs = mixture.inputs(5, 2, torch.float16)
    for each in (module, other):
        assert_each_token_close(each(*(t.to(device) for t in inputs)).cpu(), mixture.expected(*inputs), torch.float16)


def test_a_state_dict_with_wrong_biases_is_refused_and_changes_nothing():
    mixture = Mixture("silu", True, 2, 64, 32)
    module = QuantExperts(mixture.experts, 2, biases=mixture.biases)
    before = module.state_dict()
    good = QuantExperts(mixture.experts[::-1], 2, biases=[-bias for bias in mixture.biases]).state_dict()
    wrong = {
        r"Missing .*1\.up_proj\.bias": {key: value for key, value in good.items() if key != "1.up_proj.bias"},
        r"1\.down_proj\.bias is \[1\]": {**good, "1.down_proj.bias": torch.zeros(1)},
        "qzeros": {**good, "1.down_proj.qzeros": torch.zeros(1)},
    }
    for message, state in wrong.items():
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state)
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r"Unexpected .*0\.gate_proj\.bias"):
        QuantExperts(mixture.experts, 2).load_state_dict(good)
    with pytest.raises(InputError, match="with relu2 has the layers"):
        QuantExperts(mixture.experts, 2, "relu2")


@pytest.mark.parametrize("model_type", MIXTURES)
def test_it_stands_in_for_transformers_experts(model_type):
    """Against the stock model with the same, dequantized, weights: logits, and gradients through the experts."""
    stock, ids = mixture_model(model_type), token_ids(2, 9)
    model = copy.deepcopy(stock)
    quantize_experts(model, dequantized_into=stock)
    assert all(isinstance(block.experts, QuantExperts) for block in sparse_blocks(model))
    results = []
    for each in (pickle.loads(pickle.dumps(model)), stock):
        output = each(ids, labels=ids, use_cache=False, output_router_logits=model_type != "deepseek_v3")
        gradient = torch.autograd.grad(output.loss, each.model.layers[0].self_attn.o_proj.weight)
        results.append((output.logits, output.get("router_logits"), gradient))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_experts_that_the_op_cannot_run_are_refused():
    block, *_ = sparse_blocks(mixture_model("mixtral", hidden_act="relu"))
    assert not can_replace_experts(block)
    assert not can_replace_experts(block.gate)
    with pytest.raises(InputError, match="MixtralSparseMoeBlock"):
        replace_experts(block, [])


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 lacks Nemotron-H")
def test_it_stands_in_for_experts_without_a_gate():
    stock = tiny_model("nemotron_h", **copy.deepcopy(UNUSUAL_MIXTURES["nemotron_h"]))
    (block,), x = sparse_blocks(stock), normal(1, 9, 64)
    experts = Mixture("relu2", False, 8, 64, 64).experts
    for index, (up, down) in enumerate(experts):
        block.experts.up_proj.data[index], block.experts.down_proj.data[index] = up.dequantize(), down.dequantize()
    expected = block(x)
    assert replace_experts(block, experts).activation == "relu2"
    torch.testing.assert_close(block(x), expected, rtol=1e-4, atol=1e-4)
