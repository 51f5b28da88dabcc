"""What every instruction set must get right in the Kronecker transform and the integer matmul. See cpu_checks.py."""

import itertools
import math
import random

import torch
from support.cpu_checks import assert_same, torch_threads, uniform_weight
from support.matmuls import normal

from awq.formats.plain import FACTOR_DTYPE, QuantizedWeight
from awq.ops.cpu_support import DTYPES
from awq.ops.hadamard.matrices import hadamard_factors, rotation_factors
from awq.ops.integer import cpu as integer
from awq.ops.integer.reference import multiply
from awq.ops.kronecker import cpu as kronecker
from awq.ops.kronecker import layout, reference
from awq.ops.w4a16 import pack

MAX_CODE = 15
CHECKS = []
TOKENS = (1, 19)  # on every instruction set, the second makes whole tiles and leaves some over


def check(function):
    CHECKS.append(function)
    return function


def packed(left, right):
    return layout.pack(left.to(FACTOR_DTYPE), right.to(FACTOR_DTYPE)), len(right)


def identity(rows, columns):
    return packed(torch.eye(rows), torch.eye(columns))


def small_integers(*shape, seed=0):
    """Every sum of their products is exact in fp32, in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).float()


def assert_transforms_exactly(left, right, dtype=torch.float32, tokens=2):
    x, factors = small_integers(tokens, len(left) * len(right)).to(dtype), packed(left, right)
    assert_same(kronecker.transform(x, *factors, 0.3), reference.transform(x, *factors, 0.3))


def linear(x, weight, factors, bits, clip=1.0, bias=None, threads=1):
    packed_weight = pack(weight)
    with torch_threads(threads):
        return integer.linear(x, packed_weight, bias, *factors, clip, bits)


def assert_multiplies_exactly(x, weight, factors, bits, clip=1.0, bias=None, threads=1):
    """For tokens whose transform is exact."""
    expected = multiply(reference.quantize(x, *factors, clip, bits), weight, bias).to(x.dtype)
    assert_same(linear(x, weight, factors, bits, clip, bias, threads), expected)


@check
def dense_factors_of_any_size():
    for rows, columns in [*((rows, 16) for rows in range(1, 15)), (17, 32), (36, 48), (5, 64), (2, 128), (257, 16)]:
        left, right = small_integers(rows, rows, seed=1), small_integers(columns, columns, seed=2)
        assert_transforms_exactly(left, right, DTYPES[rows % 3])


@check
def hadamard_factors_of_any_size():
    for number, size in enumerate([16, 32, 64, 128, 256, 512, 4096, 192, 320, 576, 1536, 14336]):
        left, right = hadamard_factors(size)
        assert_transforms_exactly(left, right, DTYPES[number % 3])
        assert_transforms_exactly(left.T * -0.25, right * 3, tokens=1)


@check
def factors_that_are_nearly_hadamard_ones():
    """The kernel must not take butterflies for them."""
    left, right = hadamard_factors(128)
    flips = [(which, row, column) for which in (0, 1) for row in (0, 1, 2, 4, -1) for column in (0, 1, 3, 4, -1)]
    for which, *entry in [*flips, *((which, slice(None), 2) for which in (0, 1)), (0, 4), (1, 8)]:
        factors = [left.clone(), right.clone()]
        factors[which][tuple(entry)] *= -1
        assert_transforms_exactly(*factors, tokens=1)
    assert_transforms_exactly(torch.kron(small_integers(3, 3), left), right)
    assert_transforms_exactly(left, torch.kron(small_integers(2, 2), right))


@check
def rotations_of_real_values():
    for dtype, size in zip(DTYPES * 2, (576, 1536, 2048, 1072, 64, 960), strict=True):
        x, factors = normal(3, size, dtype=dtype), packed(*rotation_factors(size))
        expected = reference.transform(x.double(), *factors, 1.0)
        actual = kronecker.transform(x, *factors, 1.0).double()
        torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


@check
def tokens_round_as_in_torch():
    x = normal(7, 80) * torch.tensor([1, 1e-30, 1e30, 1e-40, 0, 1, 1])[:, None]
    x[5], x[6] = torch.arange(175, 255) / -2, torch.arange(80) % 15 / 2  # with a scale of 1, ties
    for dtype in (torch.float32, torch.bfloat16):
        for bits in (8, 4):
            for clip in (1.0, 0.84, 0.01):
                arguments = x.to(dtype), *identity(5, 16), clip, bits
                assert_same(kronecker.quantize(*arguments), reference.quantize(*arguments))


@check
def integer_matmuls_of_random_shapes():
    rng = random.Random(0)
    for seed in range(40):
        rows, columns = rng.randint(1, 20), rng.choice([16, 16, 32, 64])
        outputs, tokens = rng.choice([1, 15, 16, 17, 33, rng.randint(1, 100)]), seed % 20 + 1
        dtype, bits, clip = rng.choice(DTYPES), rng.choice([8, 4]), rng.choice([1.0, 0.8, 0.3])
        weight = QuantizedWeight.random(outputs, rows * columns, rows * columns, seed=seed)
        factors = packed(small_integers(rows, rows, seed=seed), small_integers(columns, columns, seed=seed + 1))
        bias = normal(outputs, dtype=dtype, seed=seed) if rng.random() < 0.5 else None
        x = small_integers(tokens, rows * columns, seed=seed + 2).to(dtype)
        assert_multiplies_exactly(x, weight, factors, bits, clip, bias, rng.randint(1, 2))


@check
def integer_matmuls_of_several_blocks_of_tokens_outputs_and_inputs():
    for tokens, outputs, rows, bits in [(401, 20, 3, 8), (11, 1090, 2, 4), (10, 40, 133, 8), (10, 40, 133, 4)]:
        weight = QuantizedWeight.random(outputs, rows * 16, rows * 16)
        assert_multiplies_exactly(normal(tokens, rows * 16), weight, identity(rows, 16), bits, 0.9, normal(outputs))


@check
def extreme_codes_do_not_overflow():
    """The clip makes every code the lowest or the highest."""
    sylvester = hadamard_factors(16384)[1]
    factors = packed(torch.kron(sylvester[:4, :4], sylvester), sylvester)
    x = torch.zeros(10, 65536)
    x[:, 0] = torch.tensor([-1, 1]).repeat(5)  # spreads evenly
    for bits in (8, 4):
        assert reference.quantize(x[:1], *factors, 0.5, bits).codes.max() == -(2 ** (bits - 1))
        for tokens, code, zero in [(10, MAX_CODE, 0), (2, MAX_CODE, 0), (2, 0, MAX_CODE)]:
            assert_multiplies_exactly(x[:tokens], uniform_weight(1, 65536, code, zero), factors, bits, 0.5)


@check
def sums_at_the_limit_of_16_bits():
    """Without VNNI, a dot takes two of each four inputs. It runs over 128 inputs only where that can't overflow."""
    limit, weight = (2**15 - 1) // MAX_CODE, uniform_weight(1, 256, MAX_CODE, 0)
    cases = list(itertools.product((limit, limit + 1), (1, -1), (0, 1), (0, 1)))
    x = torch.zeros(len(cases), 2, 32, 2, 2)  # tokens, runs, fours, dots, pairs
    for token, (total, sign, run, dot) in zip(x, cases, strict=True):
        token[run, :, dot] = sign * torch.tensor([127] * (total // 127) + [total % 127] + [0] * 64)[:64].view(32, 2)
    x = x.flatten(1)
    for tokens in (*x.split(1), x, x[:9], x[:8].repeat(2, 1)):
        assert_multiplies_exactly(tokens, weight, identity(16, 16), 8)


@check
def a_token_depends_on_no_other_and_on_no_thread():
    weight, bias, x = QuantizedWeight.random(100, 576, 576), normal(100), normal(19, 576)
    for bits, factors in [(8, packed(*rotation_factors(576))), (4, packed(normal(18, 18), normal(32, 32)))]:
        expected = multiply(kronecker.quantize(x, *factors, 0.9, bits), weight, bias)
        for threads in (1, 2, 23):
            assert_same(linear(x, weight, factors, bits, 0.9, bias, threads), expected)
        assert_same(linear(x[5:6], weight, factors, bits, 0.9, bias), expected[5:6])


@check
def a_token_that_is_not_finite_spoils_only_itself_and_zeros_give_the_bias():
    weight = QuantizedWeight.random(20, 64, 64)
    for factors in (packed(*rotation_factors(64)), identity(4, 16)):
        for dtype, value in zip(DTYPES, (math.inf, -math.inf, math.nan), strict=True):
            x, bias = normal(TOKENS[-1], 64, dtype=dtype), normal(20, dtype=dtype)
            x[0] = 0
            clean = linear(x, weight, factors, 8, bias=bias)
            x[1, 40] = x[-1, 63] = value
            y = linear(x, weight, factors, 8, bias=bias)
            assert_same(y[0], bias)
            assert_same(y[2:-1], clean[2:-1])
            assert y[[1, -1]].isnan().all()
            assert not kronecker.transform(x, *factors, 1.0)[1].isfinite().any()
            assert not kronecker.quantize(x, *factors, 1.0, 4).scales[1].isfinite()
