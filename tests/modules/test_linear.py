import copy

import pytest
import torch
from support.matmuls import assert_close, assert_same_weight, normal

from awq.formats import gemm
from awq.formats.plain import QuantizedWeight
from awq.modules.linear import QuantLinear


def test_the_state_dict_is_the_standard_format(device):
    weight, bias = QuantizedWeight.random(24, 192, 64, device), normal(24, dtype=torch.float16, device=device)
    state, expected = QuantLinear(weight, bias).state_dict(), gemm.pack(weight) | {"bias": bias}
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
        r"\(24, 64, 64\)": gemm.pack(QuantizedWeight.random(24, 64, 64)),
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
