"""Seeded inputs for the W4A16 op, and what its result must satisfy."""

from dataclasses import replace

import torch

from awq.formats.plain import QuantizedWeight
from awq.ops.w4a16 import reference


def normal(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device).to(dtype)


def assert_close(y, x, weight, bias=None):
    expected = reference.linear(x, weight, bias)
    assert (y.dtype, y.shape, y.device) == (x.dtype, expected.shape, x.device)
    assert reference.relative_error(y, expected) <= reference.TOLERANCE[x.dtype]


def assert_same_weight(found, expected):
    assert found.bits == expected.bits
    assert torch.equal(found.q, expected.q)
    assert torch.equal(found.zeros, expected.zeros)
    assert torch.equal(found.scales.float(), expected.scales.float())


def exact_case(tokens, outputs, inputs, group_size, dtype, device, bits=4):
    """Small integers and powers of two: any order of summing is exact, so one wrong term in one output shows."""
    weight = QuantizedWeight.random(outputs, inputs, group_size, device, seed=outputs + inputs, bits=bits)
    weight = replace(weight, scales=torch.exp2(weight.scales.float().log2().round() + 1 + bits).half())
    x = normal(tokens, inputs, device=device, seed=tokens).round().to(dtype)
    return x, weight, normal(outputs, device=device, seed=1).round().to(dtype)


def is_rounded(y, expected):
    allowed = expected.abs() * (torch.finfo(y.dtype).eps * 0.51) + 2e-3  # the smallest term is 2^-5
    return y.shape == expected.shape and bool(((y - expected).abs() <= allowed).all())
