from dataclasses import replace

import pytest
import torch

from awq.formats.plain import QuantizedWeight
from awq.modules.fused import FusedLinear
from awq.modules.quant_linear import QuantLinear
from awq.ops import w4a16
from awq.ops.w4a16 import cpu, cuda


@pytest.mark.parametrize("layout", [cpu, cuda])
@pytest.mark.parametrize(("inputs", "group_size"), [(256, 128), (192, 64), (96, 32), (72, 72)])
def test_packed_weights_side_by_side_are_the_packed_joint_weight(layout, inputs, group_size):
    parts = [QuantizedWeight.random(outputs, inputs, group_size, seed=outputs) for outputs in (96, 32, 40)]
    joint = QuantizedWeight(*(torch.cat([getattr(part, name) for part in parts]) for name in ("q", "zeros", "scales")))
    assert torch.equal(torch.cat([layout.pack(part) for part in parts]), layout.pack(joint))


def random_weight(device, seed, outputs, group, shift=None):
    order = None if shift is None else torch.arange(128, dtype=torch.int32, device=device).roll(shift)
    return replace(QuantizedWeight.random(outputs, 128, group, device, seed), input_order=order)


@pytest.mark.parametrize(
    ("shapes", "matmuls"),  # of each layer: its outputs, its group, and by how much its inputs are out of order
    [
        ([(64, 64), (32, 64), (40, 64)], 1),
        ([(40, 64), (32, 64)], 2),
        ([(32, 64), (32, 32)], 2),
        ([(64, 64, 5), (32, 64, 5), (40, 64, 5)], 1),
        ([(32, 64, 5), (32, 64, 5), (32, 64, 6)], 3),
        ([(32, 64), (32, 64, 5)], 2),
        ([(32, 64, 5), (32, 64)], 2),
    ],
)
def test_layers_share_one_matmul_and_one_buffer_where_they_can(device, monkeypatch, shapes, matmuls):
    x = torch.randn(3, 128, device=device, dtype=torch.float16)
    weights = [random_weight(device, seed, *shape) for seed, shape in enumerate(shapes)]
    layers = [QuantLinear(weight, torch.randn(weight.out_features).half()) for weight in weights]
    expected = torch.cat([layer(x) for layer in layers], dim=1)

    fused = FusedLinear(layers, torch.cat([layer.bias for layer in layers]))
    assert len({layer.packed.untyped_storage().data_ptr() for layer in layers}) == matmuls
    assert torch.equal(torch.cat([layer(x) for layer in layers], dim=1), expected)
    calls, linear = [], w4a16.linear
    monkeypatch.setattr(w4a16, "linear", lambda *arguments: calls.append(None) or linear(*arguments))
    torch.testing.assert_close(fused(x), expected, atol=4e-3, rtol=4e-3)
    assert len(calls) == matmuls
