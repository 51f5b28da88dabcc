"""The format of W4A8 and W4A4 is frozen. These tests spell it out as docs/reference/checkpoints.md does."""

from dataclasses import replace

import pytest
import torch
from support.transformed import both_schemes, transformed_weight

from awq.errors import InputError
from awq.formats import FORMATS, TRANSFORMED
from awq.formats.config import QuantConfig
from awq.formats.plain import QuantizedWeight, Transform
from awq.formats.transformed import INPUT_BITS
from awq.modules.quant_linear import QuantLinear
from awq.quant.choices import W4A4, W4A8
from awq.quant.spec import Recipe, Shape, WeightSpec

OTHERS = [format for format in FORMATS if format != TRANSFORMED]
CODES = [[1, 2, 3, 4, 5, 6, 7, 0, 9, 15], [15, 0, 0, 0, 0, 0, 0, 8, 0, 1]]
LEFT = [[1, 2], [0, -1]]
RIGHT = [[1, 0, 0, 0, 0], [0.5, 1, 0, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 2], [0, 0, -1, 0, 0]]
STORED = {
    "weight_codes": torch.tensor([[0x07654321, 0xF9], [0x8000000F - 2**32, 0x10]], dtype=torch.int32),
    "weight_zeros": torch.tensor([3, 15], dtype=torch.uint8),
    "weight_scales": torch.tensor([0.5, 0.25], dtype=torch.float16),
    "transform_left": torch.tensor(LEFT, dtype=torch.bfloat16),
    "transform_right": torch.tensor(RIGHT, dtype=torch.bfloat16),
    "transform_clip": torch.tensor([0.75], dtype=torch.float32),
}


@both_schemes
def test_the_settings(scheme):
    stored = {"quant_method": "awq", "version": scheme, "format_version": 1, "modules_to_not_convert": None}
    config = QuantConfig(TRANSFORMED, Recipe(WeightSpec(-1, input_bits=int(scheme[-1]))))
    assert config.to_checkpoint() == stored
    assert QuantConfig.from_checkpoint(stored) == config


@both_schemes
def test_the_tensors(scheme):
    transform = Transform(torch.tensor(LEFT).bfloat16(), torch.tensor(RIGHT).bfloat16(), 0.75, INPUT_BITS[scheme])
    grid = torch.tensor([[3], [15]]).byte(), torch.tensor([[0.5], [0.25]]).half()
    weight = QuantizedWeight(torch.tensor(CODES).byte(), *grid, transform=transform)
    torch.testing.assert_close(TRANSFORMED.pack(weight), STORED, rtol=0, atol=0)


@pytest.mark.parametrize(("scheme", "top"), [(W4A8, 127), (W4A4, 7)])
def test_what_they_compute(scheme, top):
    x = [3, -1, 4, 1, -5, 9, 2, -6, 5, 8]
    pairs = [(a, b) for a in range(2) for b in range(5)]
    z = [sum(LEFT[i][a] * RIGHT[j][b] * x[5 * a + b] for a, b in pairs) for i, j in pairs]
    step = 0.75 * max(map(abs, z)) / top
    rounded = [min(max(round(value / step), -top - 1), top) for value in z]
    assert all(abs(value / step % 1 - 0.5) > 0.01 for value in z) and max(rounded) == top
    expected = [
        step * scale * sum(code * (q - zero) for code, q in zip(rounded, row, strict=True))
        for row, zero, scale in zip(CODES, (3, 15), (0.5, 0.25), strict=True)
    ]
    layer = QuantLinear(TRANSFORMED.unpack(STORED, WeightSpec(-1, input_bits=INPUT_BITS[scheme]), Shape(2, 10)))
    torch.testing.assert_close(layer(torch.tensor(x).float()), torch.tensor(expected))


def test_no_tensor_has_a_name_from_another_format():
    others = {name for format in OTHERS for name in format.layout(WeightSpec(32), Shape(8, 64))}
    assert STORED.keys().isdisjoint({*others, "weight"})


@pytest.mark.parametrize("format", OTHERS)
def test_no_other_format_drops_the_transform(format):
    weight = transformed_weight(8, 64, 8)
    with pytest.raises(InputError, match="transform"):
        format.pack(weight)
    with pytest.raises(InputError, match="can't hold a layer with 8-bit inputs"):
        QuantLinear(weight, format=format)


def test_it_writes_nothing_that_it_would_not_read():
    plain = QuantizedWeight.random(8, 514, 514)
    with pytest.raises(InputError, match="only layers with a transform"):
        TRANSFORMED.pack(plain)
    wide = Transform(torch.eye(257).bfloat16(), torch.eye(2).bfloat16(), 1.0, 8)
    with pytest.raises(InputError, match="1 to 256 rows"):
        TRANSFORMED.pack(replace(plain, transform=wide))
