"""Seeded W4A8 and W4A4 weights, made without the quantizer."""

import re
from dataclasses import replace

import pytest
import torch

from awq.formats.plain import FACTOR_DTYPE, QuantizedWeight, Transform
from awq.formats.transformed import INPUT_BITS

COLUMNS = 16
CLIPS = {8: 1.0, 4: 0.85}

both_schemes = pytest.mark.parametrize("scheme", INPUT_BITS)


def transform_for(layer, inputs, bits):
    """Orthogonal factors that differ from their transposes. Layers that share an input get equal ones."""
    reader = re.sub(r"(q|k|v|gate|up)_proj", "", layer)
    generator = torch.Generator().manual_seed(sum(reader.encode()))
    squares = (torch.randn(size, size, generator=generator) for size in (inputs // COLUMNS, COLUMNS))
    return Transform(*(torch.linalg.qr(square).Q.to(FACTOR_DTYPE) for square in squares), CLIPS[bits], bits)


def transformed_weight(outputs, inputs, bits, layer="", seed=0):
    weight = QuantizedWeight.random(outputs, inputs, inputs, seed=seed)
    return replace(weight, transform=transform_for(layer, inputs, bits))


def fields(weight):
    """All of a weight, for `assert_close`."""
    return {**vars(weight), "transform": weight.transform and vars(weight.transform)}
