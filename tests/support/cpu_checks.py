"""What every instruction set of the CPU matmul must get right, whether it runs in this process or in an emulator."""

import math
import platform
import random
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from unittest import mock

import torch
from support.matmuls import normal
from support.sweep_cases import check_sweep
from torch.nn import functional

from awq.formats.plain import QuantizedWeight
from awq.ops import embedding, w4a16
from awq.ops.w4a16 import cpu, reference
from awq.quant.blocks import IQ4_LEVELS
from awq.quant.choices import BITS

MAX_CODE = 15
ON_ARM = platform.machine().lower() in ("aarch64", "arm64")
INSTRUCTION_SETS = ("portable", "neon", "neon-dotprod") if ON_ARM else ("portable", "avx2", "avx512", "avx512-vnni")

TOKENS = (1, 3, 13)  # the last is past the decode kernel on every instruction set
# Of a token's outputs' RMS, on top of one rounding to the dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-4, torch.bfloat16: 2e-3}

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def poisoned_outputs():
    """Fills new tensors with NaNs, or else a kernel that leaves one unwritten might find the last result in it."""
    new_empty = torch.Tensor.new_empty

    def new_poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(math.nan if tensor.is_floating_point() else 85)

    return mock.patch.object(torch.Tensor, "new_empty", new_poisoned)


def kernel_for(weight, dtype, rounds_inputs=False):
    return cpu.kernel(torch.device("cpu"), dtype, weight.spec, weight.shape, rounds_inputs)


def matmul(x, weight, bias=None, threads=1, rounds_inputs=False):
    packed = cpu.pack(weight)
    with torch_threads(threads):
        return kernel_for(weight, x.dtype, rounds_inputs)(x, packed, bias)


def assert_matches(x, weight, bias=None, threads=1):
    actual, expected = matmul(x, weight, bias, threads), reference.linear(x, weight, bias).double()
    assert (actual.dtype, actual.shape) == (x.dtype, expected.shape)
    rounding = expected.abs() * torch.finfo(x.dtype).eps / 2
    excess = ((actual.double() - expected).abs() - rounding).clamp(min=0)
    # A few outputs can cancel to near zero together, so theirs is the RMS to be expected, not the one that came out.
    if weight.out_features < 16:
        expected = x.double().norm(dim=1, keepdim=True) * weight.dequantize().abs().max()
    allowed = TOLERANCE[x.dtype] * expected.square().mean(1).sqrt()
    error = excess.square().mean(1).sqrt()
    case = f"{x.dtype} {list(x.shape)} by {weight.out_features} outputs in groups of {weight.group_size}"
    assert (error <= allowed).all(), f"{case}: {(error / allowed).max():.3g} times the tolerance"


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def uniform_weight(outputs, inputs, code, zero, scale=1.0, dtype=torch.float16, bits=4):
    q, zeros = torch.full((outputs, inputs), code), torch.full((outputs, 1), zero)
    return QuantizedWeight(q.byte(), zeros.byte(), torch.full((outputs, 1), scale, dtype=dtype), bits=bits)


@check
def random_shapes():
    rng = random.Random(0)
    for seed in range(60):
        group_size = rng.choice([32, 64, 96, 128, 160, 256, None])
        inputs = group_size * rng.randint(1, 5) if group_size else rng.choice([1, 7, 33, rng.randint(1, 700)])
        outputs = rng.choice([1, 15, 16, 17, 33, rng.randint(1, 100)])
        tokens, dtype = rng.choice([1, rng.randint(2, 8), rng.randint(9, 30)]), rng.choice(cpu.DTYPES)
        weight = QuantizedWeight.random(outputs, inputs, group_size or inputs, seed=seed, bits=BITS[seed % len(BITS)])
        bias = normal(outputs, dtype=dtype, seed=seed) * 0.01 if rng.random() < 0.5 else None
        assert_matches(normal(tokens, inputs, dtype=dtype, seed=seed), weight, bias, rng.randint(1, 2))


@check
def every_token_count_of_a_register_tile():
    weight = QuantizedWeight.random(40, 64, 32)
    for tokens in range(1, 51):
        assert_matches(normal(tokens, 64), weight)


@check
def several_blocks_of_tokens_outputs_and_inputs():
    for tokens, outputs, inputs in [(401, 20, 288), (14, 1090, 288), (195, 530, 32), (2, 20, 70_016)]:
        assert_matches(normal(tokens, inputs), QuantizedWeight.random(outputs, inputs, 32), normal(outputs))


@check
def same_bits_for_any_thread_count():
    weight, bias = QuantizedWeight.random(300, 384, 64), normal(300)
    for tokens in TOKENS:
        x = normal(tokens, 384)
        expected = matmul(x, weight, bias, 1)
        for threads in (2, 3, 23):
            assert_same(matmul(x, weight, bias, threads), expected)


@check
def every_code_and_zero_point_is_exact():
    for bits in BITS:
        weight = QuantizedWeight.random(48, 64, 32, bits=bits)
        for scales in (weight.scales, -weight.scales.bfloat16() * 1e-20, weight.scales * 1e-3):
            scaled = replace(weight, scales=scales)
            for tokens in (2, 64):
                outputs = [matmul(x, scaled) for x in torch.eye(64).split(tokens)]
                assert_same(torch.cat(outputs), scaled.dequantize().T)


@check
def rows_are_gathered_exactly():
    rows = torch.tensor([[36, 0, 17], [37, -1, 2**40]])
    for bits, dtype in zip(BITS, cpu.DTYPES * 2, strict=True):
        for inputs, group_size in [(192, 64), (50, 50)]:
            weight = QuantizedWeight.random(37, inputs, group_size, bits=bits)
            known, unknown = embedding.gather(rows, w4a16.pack(weight), dtype)
            assert_same(known, weight.dequantize(dtype)[rows[0]])
            assert unknown.isnan().all()


@check
def panels_are_rounded_exactly():
    for table in (None, IQ4_LEVELS):
        check_sweep((2, 67, 133), 15, table)


@check
def outliers():
    """They may dominate the output, or meet a weight of zero and leave all of it to their neighbours."""
    weight = QuantizedWeight.random(64, 512, 128)
    channels = torch.tensor([5, 130, 131, 300, 511])
    silenced = QuantizedWeight(weight.q.clone(), weight.zeros, weight.scales)
    silenced.q[:, channels] = weight.zeros[:, channels // 128]
    for dtype in cpu.DTYPES:
        for size in (10.0, 60.0, 120.0, 300.0, 2e4, 1e9, 1e30):
            for tokens in TOKENS if size < torch.finfo(dtype).max else ():
                x = normal(tokens, 512)
                x[:, channels] = size * (1 + x[:, channels].tanh() / 2) * x[:, channels].sign()
                assert_matches(x.to(dtype), weight)
                assert_matches(x.to(dtype), silenced)


@check
def any_magnitude():
    weight = QuantizedWeight.random(32, 256, 64)
    for dtype in (torch.float32, torch.bfloat16):
        for tokens in TOKENS:
            x = normal(tokens, 256)
            spread = torch.logspace(-35, 35, 256)[torch.arange(256) * 37 % 256]
            sparse = x * (normal(tokens, 256, seed=1) > 1.5)
            for values in (x * 1e-35, x * 1e-30, x * 1e6, x * 1e37, x * spread, x.abs() + 100, sparse):
                assert_matches(values.to(dtype), weight)
            x[:, 0] = torch.finfo(dtype).max
            assert_matches(x.to(dtype), weight)


@check
def integer_sums_do_not_overflow():
    extremes = [2 - 2**-23, 1 + 0x7F7F * 2**-21, 1 + 0x8080 * 2**-21, 1 + 2**-6]
    for dtype, bits in product(cpu.DTYPES, (4, 5, 6, 8)):
        for code, zero in [(2**bits - 1, 0), (0, 2**bits - 1)]:
            for value in extremes:
                x = torch.tensor([[value], [-value]]).expand(2, 1024).to(dtype).contiguous()
                assert_matches(x, uniform_weight(16, 1024, code, zero, 2.0 ** (4 - bits), bits=bits))


@check
def infinities_and_nans_stay_in_their_token():
    weight = QuantizedWeight.random(20, 64, 32)
    for dtype in cpu.DTYPES:
        for tokens in TOKENS:
            for value in (math.inf, -math.inf, math.nan):
                x = normal(tokens, 64, dtype=dtype)
                x[-1, 40] = value
                actual, expected = matmul(x, weight), reference.linear(x, weight).to(dtype)
                assert_same(actual[-1], expected[-1])
                torch.testing.assert_close(actual[:-1], expected[:-1])


@check
def zero_input_gives_the_bias():
    weight = QuantizedWeight.random(20, 64, 32)
    for dtype in cpu.DTYPES:
        for tokens in TOKENS:
            bias = normal(20, dtype=dtype)
            assert_same(matmul(torch.zeros(tokens, 64, dtype=dtype), weight, bias), bias.expand(tokens, 20))


@check
def every_16_bit_value_converts_and_rounds_as_in_torch():
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
        for scale in (1.0, 1.5, 0.37):  # exact; with ties; down into the subnormals
            weight = uniform_weight(1, 1, 1, 0, scale)
            assert_same(matmul(x, weight), (x.float() * weight.dequantize()).to(dtype))


def assert_rounds_finely(x, weight, bias=None, threads=1):
    """An output is off by no more than if each input had moved by 2^-16 of the largest within 128 of it."""
    actual, expected = matmul(x, weight, bias, threads, rounds_inputs=True), reference.linear(x, weight, bias)
    peaks = functional.max_pool1d(x.double().abs()[None], 255, 1, 127)[0]
    dense = weight.dequantize().double()
    bound = peaks @ dense.abs().T * 1.01 * 2**-16 + expected.abs() * torch.finfo(x.dtype).eps
    assert ((actual.double() - expected).abs() <= bound + 1e-7 * (x.dtype is torch.float16)).all()
    if x.dtype is torch.float32 and x.diff().any():  # and the errors of different inputs don't add up
        assert (actual.double() - expected).norm() <= (peaks.square() @ dense.square().T).sum().sqrt() * 2**-15


@check
def rounded_inputs_in_random_shapes():
    rng = random.Random(1)
    for seed in range(48):
        group_size = rng.choice([32, 64, 96, 128, 192, 256, None])
        inputs = group_size * rng.randint(1, 6) if group_size else rng.choice([7, 33, rng.randint(100, 900)])
        weight = QuantizedWeight.random(rng.randint(1, 70), inputs, group_size or inputs, "cpu", seed, BITS[seed % 6])
        x = normal(rng.choice([1, 2, rng.randint(3, 30)]), inputs, dtype=rng.choice([torch.float32, *cpu.DTYPES]))
        x[:, rng.randrange(inputs)] *= rng.choice([0, 1, 1000])
        assert_rounds_finely(x, weight, normal(weight.out_features, dtype=x.dtype) * 0.01, rng.randint(1, 2))
    for tokens, outputs, inputs in [(401, 20, 288), (14, 1090, 288), (5, 20, 4096)]:
        assert_rounds_finely(normal(tokens, inputs), QuantizedWeight.random(outputs, inputs, 32))


@check
def rounded_inputs_at_the_extremes():
    weight = QuantizedWeight.random(300, 384, 64)
    for tokens in TOKENS:
        x = normal(tokens, 384)
        assert_same(matmul(x, weight, None, 3, True), matmul(x, weight, None, 1, True))
        assert not matmul(x * 0, weight, rounds_inputs=True).any()
        for factor in (1e-28, 1e36):
            assert_rounds_finely(x * factor, weight)
        for code, zero in [(255, 0), (0, 255)]:
            assert_rounds_finely(x[:, :1].expand(-1, 384).contiguous(), uniform_weight(16, 384, code, zero, bits=8))
        for value in (math.inf, -math.nan):
            x[-1, 40] = value
            finite = matmul(x, weight, rounds_inputs=True).isfinite()
            assert finite[:-1].all() and not finite[-1].any()
