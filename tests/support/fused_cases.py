"""Checks of the decode matmul's fusions."""

import pytest
import torch
from support.every_plan import gpu
from support.matmuls import normal

from awq.formats.plain import QuantizedWeight
from awq.ops import cuda_support, w4a16
from awq.ops.activation.reference import gated_activation
from awq.ops.norm.reference import rms_norm
from awq.ops.w4a16 import fused, reference

EPS = 0.05  # large enough to matter


def needs_hopper():
    if cuda_support.device_code(gpu()) != "90a":
        pytest.skip("needs Hopper")


def operands(tokens, outputs, inputs, group_size, bits, has_bias, dtype):
    weight = QuantizedWeight.random(outputs, inputs, group_size, gpu(), bits=bits)
    bias = normal(outputs, dtype=dtype).to(gpu()) if has_bias else None
    return normal(tokens, inputs, dtype=dtype).to(gpu()), weight, bias


def assert_rows_close(found, expected, dtype):
    """Each token by itself, so that one with another's factor shows."""
    errors = (found.float() - expected).norm(dim=1)
    assert (errors <= 2 * torch.finfo(dtype).eps * expected.norm(dim=1)).all(), errors / expected.norm(dim=1)


def check_gate(tokens, outputs, inputs, group_size, bits, has_bias, kind, dtype):
    x, weight, bias = operands(tokens, outputs, inputs, group_size, bits, has_bias, dtype)
    squares = (
        normal(tokens, inputs // 16).to(gpu()).square() * torch.arange(1, tokens + 1, device=gpu())[:, None] / inputs
    )
    for given, plain in ((x, x), (fused.DeferredNorm(x, squares), x * squares.sum(1, keepdim=True).rsqrt())):
        expected = reference.linear(plain.float(), weight, bias)
        expected = gated_activation(expected, kind) if kind else expected
        assert_rows_close(fused.linear(given, w4a16.pack(weight), bias, kind), expected, dtype)


def check_norm(tokens, outputs, inputs, group_size, bits, has_bias, dtype, residual_size=1.0, norm_size=1.0):
    x, weight, bias = operands(tokens, outputs, inputs, group_size, bits, has_bias, dtype)
    residual = (residual_size * normal(tokens, outputs).flip(1)).to(gpu(), dtype)
    norm = norm_size * normal(outputs).roll(1).to(gpu())
    total = residual.float() + reference.linear(x, weight, bias)
    values, squares = fused.linear_add_norm(x, w4a16.pack(weight), bias, residual, norm, EPS)
    assert_rows_close(residual, total, dtype)
    assert_rows_close(values * squares.sum(1, keepdim=True).rsqrt(), rms_norm(total, None, norm, EPS), dtype)
