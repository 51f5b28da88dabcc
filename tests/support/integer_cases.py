"""Seeded cases for the transform and the integer matmul, and what their results must satisfy on any device."""

import torch
from support.matmuls import normal

from awq.formats.plain import FACTOR_DTYPE, QuantizedWeight
from awq.ops import kronecker, w4a16
from awq.ops.integer import cuda as integer_cuda
from awq.ops.integer import reference as integer_reference
from awq.ops.kronecker import cuda as kronecker_cuda
from awq.ops.kronecker import reference
from awq.ops.w4a16 import cuda as w4a16_cuda
from awq.ops.w4a16.reference import TOLERANCE, relative_error


def dense_factors(rows, columns, device):
    """Neither symmetric nor orthogonal, so that a transposed one shows."""
    pair = (normal(size, size, seed=seed) / size**0.5 for seed, size in enumerate((rows, columns)))
    return kronecker.pack(*(factor.to(device, FACTOR_DTYPE) for factor in pair))


def shuffling_factors(rows, columns, device):
    """Signed permutations, through which every value passes exactly."""
    generator = torch.Generator().manual_seed(rows + columns)
    pair = (
        torch.eye(size)[torch.randperm(size, generator=generator)] * normal(size, seed=size).sign()
        for size in (rows, columns)
    )
    return kronecker.pack(*(factor.to(device, FACTOR_DTYPE) for factor in pair))


def whole_tokens(tokens, features, bits, dtype, device):
    """Multiples of a power of two, which reach the highest code: with a clip of 1, rounding changes nothing."""
    top = reference.highest_code(bits)
    codes = (normal(tokens, features, seed=tokens) * top / 2).round().clamp(-top, top)
    codes[torch.arange(tokens), torch.arange(tokens) % features] = top
    return (codes * torch.exp2(torch.arange(tokens)[:, None] % 3 - 6.0)).to(device, dtype)


def check_transform(transform, tokens, rows, columns, dtype, device):
    x, factors = normal(tokens, rows * columns, dtype=dtype).to(device), dense_factors(rows, columns, device)
    y = transform(x, factors, columns, 0.7)
    assert (y.shape, y.dtype) == (x.shape, dtype)
    assert relative_error(y, reference.transform(x.float(), factors, columns, 0.7)) <= TOLERANCE[dtype]
    factors = shuffling_factors(rows, columns, device)
    assert torch.equal(transform(x, factors, columns, 1.0), reference.transform(x, factors, columns, 1.0))


def check_rounding(quantize, tokens, rows, columns, bits, dtype, device):
    """A value near a tie may go either way, so each is held to half a step and the transform's own error."""
    x, factors = normal(tokens, rows * columns, dtype=dtype).to(device), dense_factors(rows, columns, device)
    exact, top = reference.transform(x.float(), factors, columns, 1.0), reference.highest_code(bits)
    codes, scales = quantize(x, factors, columns, 0.8, bits)
    slack = 2 * TOLERANCE[dtype]
    torch.testing.assert_close(scales, exact.abs().amax(1) * 0.8 / top, rtol=slack, atol=0)
    assert (codes - (exact / scales[:, None]).clamp(-top - 1, top)).abs().max() <= 0.5 + slack * top

    x, factors = whole_tokens(tokens, rows * columns, bits, dtype, device), shuffling_factors(rows, columns, device)
    found, expected = quantize(x, factors, columns, 1.0, bits), reference.quantize(x, factors, columns, 1.0, bits)
    assert torch.equal(found.codes, expected.codes)
    torch.testing.assert_close(found.scales, expected.scales, rtol=1e-6, atol=0)


def check_gpu_plans(tokens, outputs, rows, columns, bits, dtype, device):
    """Sums are exact and the rest is done in the reference's order, so every plan gives its bits."""
    inputs = rows * columns
    x, factors = normal(tokens, inputs, dtype=dtype).to(device), dense_factors(rows, columns, device)
    weight = QuantizedWeight.random(outputs, inputs, inputs, device)
    packed, bias = w4a16.pack(weight), normal(outputs, dtype=dtype).to(device)
    plain = kronecker_cuda.quantize(x, factors, columns, 0.8, bits)
    rounded = kronecker_cuda.packed_tokens(x, factors, columns, 0.8, bits, integer_cuda.takes_nibbles(device, bits))
    assert torch.equal(
        kronecker_cuda.packed_tokens(x, factors, columns, 0.8, bits, bits == 4).unpack().codes, plain.codes
    )
    expected = integer_reference.multiply(plain, weight, bias).to(dtype)
    for plan, name in [(w4a16_cuda.FASTEST, "fastest"), *enumerate(integer_cuda.plans(rounded, packed))]:
        torch.full_like(expected, torch.nan)  # freed at once, so the output gets this memory
        y = integer_cuda.multiply(rounded, packed, bias, dtype, plan)
        assert torch.equal(y, expected), f"{name}: {tokens} x {inputs} x {outputs}, {bits} bits, {dtype}"
