import random

import pytest
import torch
from support.every_plan import gpu
from support.integer_cases import check_gpu_plans, dense_factors, shuffling_factors, whole_tokens
from support.matmuls import normal

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops import integer, kronecker, w4a16
from awq.ops.integer import reference
from awq.ops.w4a16.reference import TOLERANCE, relative_error
from awq.quant.spec import Shape

PACKED = w4a16.pack(QuantizedWeight.random(8, 64, 64))

on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def linear(x, weight, factors, columns, clip=1.0, bits=8, bias=None):
    return integer.linear(x, w4a16.pack(weight), bias, factors, columns, clip, bits)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("tokens", [1, 9, 150])
def test_whole_tokens_give_the_dense_result(tokens, bits, dtype, device):
    weight, factors = QuantizedWeight.random(75, 576, 576, device), shuffling_factors(36, 16, device)
    x, bias = whole_tokens(tokens, 576, bits, dtype, device), normal(75, dtype=dtype, device=device)
    expected = kronecker.transform(x, factors, 16).float() @ weight.dequantize().T + bias
    y = linear(x[None], weight, factors, 16, bits=bits, bias=bias)
    assert (y.shape, y.dtype) == ((1, tokens, 75), dtype)
    assert relative_error(y[0], expected) <= TOLERANCE[dtype]


@pytest.mark.parametrize(("clip", "bits"), [(1.0, 8), (0.7, 4)])
@pytest.mark.parametrize("tokens", [2, 70])
def test_it_multiplies_the_rounded_tokens(tokens, clip, bits, dtype, device):
    weight, factors = QuantizedWeight.random(40, 1536, 1536, device), dense_factors(48, 32, device)
    x = normal(tokens, 1536, dtype=dtype, device=device)
    expected = reference.multiply(kronecker.quantize(x, factors, 32, clip, bits), weight)
    assert relative_error(linear(x, weight, factors, 32, clip, bits), expected) <= TOLERANCE[dtype]


@pytest.mark.parametrize("tokens", [2, 70])
def test_a_nan_reaches_its_own_outputs_only(tokens, dtype, device):
    x = normal(tokens, 64, dtype=dtype, device=device)
    x[1, 3] = torch.nan
    y = linear(x, QuantizedWeight.random(16, 64, 64, device), dense_factors(4, 16, device), 16)
    assert y[1].isnan().all() and y.isfinite().sum() == (tokens - 1) * 16


def test_the_gradient_passes_through_the_rounding():
    weight, factors = QuantizedWeight.random(24, 64, 64), dense_factors(4, 16, "cpu")
    x, bias, grad = normal(2, 3, 64).requires_grad_(), normal(24).requires_grad_(), normal(2, 3, 24, seed=1)
    linear(x, weight, factors, 16, 0.8, 4, bias).backward(grad)
    product = torch.kron(*(factor.float() for factor in kronecker.unpack(factors, 4, 16)))
    torch.testing.assert_close(x.grad, grad @ weight.dequantize() @ product)
    torch.testing.assert_close(bias.grad, grad.sum((0, 1)))


def test_no_tokens():
    assert linear(normal(2, 0, 64), QuantizedWeight.random(8, 64, 64), dense_factors(4, 16, "cpu"), 16).shape == (
        2,
        0,
        8,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 32)}, "takes 64 inputs"),
        ({"x": torch.ones(2, 64, dtype=torch.int8)}, "must be floats"),
        ({"weight": PACKED._replace(shape=Shape(80, 64))}, "wasn't packed"),
        ({"weight": PACKED._replace(shape=Shape(8, 1 << 17))}, "up to 65536"),
        ({"weight": w4a16.pack(QuantizedWeight.random(8, 64, 32))}, "one group a row"),
        ({"bias": torch.ones(3)}, "The bias must be"),
        ({"columns": 32}, "`factors` must be"),
        ({"clip": 0.0}, "clip"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    operands = {"weight": PACKED, "factors": dense_factors(4, 16, "cpu")}
    sizes = {"columns": 16, "clip": 1.0, "bits": 8}
    with pytest.raises(InputError, match=message):
        integer.linear(**{"x": normal(2, 64), "bias": None} | operands | sizes | change)


@on_gpu
@pytest.mark.parametrize("bits", [8, 4])
def test_every_plan_on_any_shape(bits, dtype, device):
    rng = random.Random(bits)
    for _ in range(20):
        shape = rng.randint(1, 400), rng.randint(1, 600), 2 * rng.randint(1, 20), rng.choice([16, 32, 64, 128])
        check_gpu_plans(*shape, bits, dtype, gpu())


@on_gpu
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("shape", [(2500, 4104, 13, 32), (300, 520, 112, 128)])
def test_every_plan_with_many_cta_tiles_or_k_tiles(shape, bits, dtype, device):
    check_gpu_plans(*shape, bits, dtype, gpu())
