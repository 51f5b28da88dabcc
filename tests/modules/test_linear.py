import copy
from dataclasses import replace

import pytest
import torch
from support.foreign import random_like
from support.matmuls import assert_close, assert_same_weight, normal

from awq.formats import COMPRESSED, GEMM
from awq.formats.plain import QuantizedWeight
from awq.modules.quant_linear import QuantLinear
from awq.quant.spec import WeightSpec


def test_the_state_dict_is_the_standard_format(device):
    weight, bias = QuantizedWeight.random(24, 192, 64, device), normal(24, dtype=torch.float16, device=device)
    state, expected = QuantLinear(weight, bias).state_dict(), GEMM.pack(weight) | {"bias": bias}
    torch.testing.assert_close(dict(state), expected, rtol=0, atol=0)


def test_loading_a_state_dict_replaces_the_weight(device):
    source = torch.nn.Sequential(QuantLinear(QuantizedWeight.random(24, 64, 32, seed=1), normal(24)))
    target = torch.nn.Sequential(QuantLinear(QuantizedWeight.random(24, 64, 32, device), torch.zeros(24)))
    target.load_state_dict(source.state_dict())
    assert_same_weight(target[0].unpack().to("cpu"), source[0].unpack())
    assert torch.equal(target[0].bias.cpu(), source[0].bias)


def test_a_wrong_state_dict_is_refused():
    layer = QuantLinear(QuantizedWeight.random(24, 64, 32))
    state = layer.state_dict()
    cases = {
        "Missing.*qzeros": {name: tensor for name, tensor in state.items() if name != "qzeros"},
        "Unexpected.*g_idx": state | {"g_idx": torch.zeros(64)},
        r"qzeros in the shape \[1, 3\]": GEMM.pack(QuantizedWeight.random(24, 64, 64)),
    }
    for message, wrong in cases.items():
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(wrong)


def test_it_survives_moves_casts_and_copies(device):
    weight, bias = QuantizedWeight.random(24, 192, 64), normal(24, dtype=torch.float16)
    layer = copy.deepcopy(QuantLinear(weight, bias).to(device).float().half())
    x = normal(3, 192, dtype=torch.float16, device=device)
    assert_close(layer(x), x, weight.to(device), bias.to(device))
    assert_same_weight(layer.cpu().unpack(), weight)
    assert_close(layer(x.cpu()), x.cpu(), weight, bias)


def test_the_weight_is_held_once(device):
    layer = QuantLinear(QuantizedWeight.random(256, 1024, 128, device))
    for tokens in (1, 300):
        layer(normal(tokens, 1024, dtype=torch.float16, device=device))
    assert sum(buffer.nbytes for buffer in layer.buffers()) * 8 == 256 * 1024 * 4.25


def test_activation_order_and_fp32_scales_are_run_and_kept(device):
    spec = WeightSpec(32, activation_order=True)
    weight = random_like("layer", (24, 128), replace(spec, scale_dtype=torch.float32))
    layer = QuantLinear(random_like("other", (24, 128), spec), format=COMPRESSED).to(device)
    layer.load_state_dict(COMPRESSED.pack(weight))
    x = normal(3, 128, dtype=torch.float16, device=device)
    assert_close(layer(x), x, weight.to(device))
    torch.testing.assert_close(dict(layer.cpu().half().state_dict()), COMPRESSED.pack(weight), rtol=0, atol=0)


def test_autocast_chooses_the_type(device):
    weight, x = QuantizedWeight.random(24, 64, 32, device), normal(3, 64, device=device).requires_grad_()
    with torch.autocast(device, torch.float16):
        y = QuantLinear(weight)(x)
    assert_close(y.detach(), x.detach().half(), weight)
    y.sum().backward()
    assert x.grad.dtype == torch.float32
