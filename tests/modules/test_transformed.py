"""QuantLinear and FusedLinear with W4A8 and W4A4 weights."""

import copy
from dataclasses import replace

import pytest
import torch
from support.checkpoints import relative_error
from support.matmuls import normal
from support.torch_limits import needs_compile
from support.transformed import both_schemes, fields, transform_for, transformed_weight

from awq.formats import GEMM
from awq.formats.plain import QuantizedWeight
from awq.formats.transformed import INPUT_BITS
from awq.modules.fused import FusedLinear
from awq.modules.quant_linear import QuantLinear
from awq.ops import integer

ROUNDING_ERROR = {8: (0.002, 0.02), 4: (0.04, 0.2)}  # of normal inputs: about 0.007 and 0.1


@pytest.fixture
def x(device):
    return normal(2, 9, 128, dtype=torch.float16).to(device)


def assert_holds(layer, weight):
    torch.testing.assert_close(fields(layer.unpack().to("cpu")), fields(weight), rtol=0, atol=0)


@both_schemes
def test_it_is_the_dense_layer_but_for_the_rounding_of_its_inputs(device, x, scheme):
    weight, bias = transformed_weight(40, 128, INPUT_BITS[scheme]), normal(40) / 20
    layer = QuantLinear(weight, bias).to(device)
    least, most = ROUNDING_ERROR[INPUT_BITS[scheme]]
    assert least < relative_error(layer(x).float().cpu(), x.float().cpu() @ weight.dequantize().T + bias) < most
    assert f"scheme={scheme}" in repr(layer)


def test_moves_casts_and_copies_leave_the_transform_alone(device, x):
    weight = transformed_weight(40, 128, 4)
    layer = copy.deepcopy(QuantLinear(weight).half().to(device).double().to(torch.bfloat16))
    assert torch.equal(layer(x), QuantLinear(weight.to(device))(x))
    assert_holds(layer.cpu(), weight)


def test_a_state_dict_replaces_the_transform_with_one_of_any_shape(device, x):
    turned = transform_for("another", 128, 4)
    weight = replace(transformed_weight(40, 128, 4, seed=1), transform=replace(turned, clip=0.7))
    layer = QuantLinear(replace(weight, transform=replace(turned, left=turned.right, right=turned.left))).to(device)
    layer.load_state_dict(QuantLinear(weight).state_dict())
    assert_holds(layer, weight)
    assert torch.equal(layer(x), QuantLinear(weight.to(device))(x))


def test_a_wrong_state_dict_is_refused_and_changes_nothing():
    weight = transformed_weight(40, 128, 8)
    layer = QuantLinear(weight)
    state = QuantLinear(transformed_weight(40, 128, 8, "another", seed=1)).state_dict()
    cases = {
        "Missing.*weight_codes": GEMM.pack(QuantizedWeight.random(40, 128, 128)),
        "Missing.*transform_clip": {name: tensor for name, tensor in state.items() if name != "transform_clip"},
        "take 16 x 16 inputs": state | {"transform_left": state["transform_right"]},
        "transform_right as torch.float16": state | {"transform_right": state["transform_right"].half()},
        "transform_left has NaN": state | {"transform_left": state["transform_left"] * torch.nan},
    }
    for message, wrong in cases.items():
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(wrong)
        assert_holds(layer, weight)
    with pytest.raises(RuntimeError, match=r"Missing.*qweight"):
        QuantLinear(QuantizedWeight.random(40, 128, 128)).load_state_dict(state)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_moves_and_offloads_it(device, x, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    weight, bias = transformed_weight(40, 128, 8), normal(40)
    model = torch.nn.Sequential(QuantLinear(weight, bias))
    accelerate.cpu_offload(model, x.device, offload_buffers, state_dict=model.state_dict())
    for _ in range(2):
        assert torch.equal(model(x), QuantLinear(weight, bias).to(device)(x))


@needs_compile
def test_torch_compile_keeps_it_in_one_graph(device, x):
    layer = QuantLinear(transformed_weight(40, 128, 4)).to(device)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_the_gradient_is_the_dense_layers(device, x):
    weight, upstream = transformed_weight(40, 128, 4), normal(2, 9, 40)
    QuantLinear(weight).to(device)(x.requires_grad_()).backward(upstream.to(x))
    assert relative_error(x.grad.float().cpu(), upstream @ weight.dequantize()) < 5e-3


@pytest.mark.parametrize("differs", [None, "left", "right", "clip", "bits", "transform"])
def test_layers_share_one_matmul_only_if_their_transforms_are_equal(device, x, monkeypatch, differs):
    *weights, last = (transformed_weight(outputs, 128, 8, seed=outputs) for outputs in (64, 32, 40))
    if differs == "transform":
        last = replace(last, transform=None)
    elif differs:
        other = getattr(transform_for("another", 128, 4), differs)
        last = replace(last, transform=replace(last.transform, **{differs: other}))
    layers = [QuantLinear(weight, normal(weight.out_features).half()).to(device) for weight in (*weights, last)]
    x = x.flatten(0, 1)
    expected = torch.cat([layer(x) for layer in layers], dim=1)

    fused = FusedLinear(layers, torch.cat([layer.bias for layer in layers]))
    assert_holds(layers[-1], last)
    calls, linear = [], integer.linear
    monkeypatch.setattr(integer, "linear", lambda *arguments: calls.append(None) or linear(*arguments))
    torch.testing.assert_close(fused(x), expected)
    assert len(calls) == {None: 1, "transform": 2}.get(differs, 3)
