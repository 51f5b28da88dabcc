import random

import pytest
import torch
from support.integer_cases import check_rounding, check_transform, dense_factors
from support.matmuls import normal

from awq.errors import InputError
from awq.ops import kronecker
from awq.ops.kronecker import layout, reference

TURING_FEATURES = 14336  # its shared memory holds no more
SHAPES = [(1, 16), (36, 16), (3, 32), (48, 32), (172, 64), (17, 128), (112, 128)]


def test_the_reference_is_the_kronecker_product():
    x, factors = normal(3, 5 * 12), dense_factors(5, 12, "cpu")
    left, right = (factor.float() for factor in kronecker.unpack(factors, 5, 12))
    torch.testing.assert_close(reference.transform(x, factors, 12, 2.0), 2 * x @ torch.kron(left, right).T)


def test_the_reference_rounds_and_clips():
    codes, scales = reference.round_tokens(torch.tensor([[14, -14, 2.5, 3.5, -0.4], [0, 0, 0, 0, 0]]), 0.5, 4)
    assert codes.tolist() == [[7, -8, 2, 4, 0], [0] * 5] and scales.tolist() == [1, 0]


def test_the_layout_loses_nothing():
    rng = random.Random(0)
    for _ in range(20):
        sizes = rng.randint(1, 70), rng.randint(1, 70)
        left, right = (normal(size, size, dtype=torch.bfloat16) for size in sizes)
        packed = kronecker.pack(left, right)
        assert len(packed) == layout.packed_size(*sizes)
        assert all(map(torch.equal, kronecker.unpack(packed, *sizes), (left, right)))


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_the_transform(rows, columns, dtype, device):
    for tokens in (1, 5):
        check_transform(kronecker.transform, tokens, rows, columns, dtype, device)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_rounding(rows, columns, bits, dtype, device):
    check_rounding(kronecker.quantize, 5, rows, columns, bits, dtype, device)


@pytest.mark.parametrize(
    ("tokens", "rows", "columns"), [(9000, 4, 16), (4000, 64, 64), (1500, 112, 128), (900, 256, 32)]
)
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_more_tokens_than_blocks(tokens, rows, columns, dtype, device):
    check_transform(kronecker.transform, tokens, rows, columns, dtype, device)
    check_rounding(kronecker.quantize, tokens, rows, columns, 8, dtype, device)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_shape(dtype, device):
    rng = random.Random(0)
    for _ in range(24):
        columns = rng.choice(layout.COLUMNS)
        shape = rng.randint(1, 700), rng.randint(1, min(layout.MAX_ROWS, TURING_FEATURES // columns)), columns
        check_transform(kronecker.transform, *shape, dtype, device)
        check_rounding(kronecker.quantize, *shape, rng.choice([8, 4]), dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [148, layout.MAX_ROWS])
def test_the_largest_factors_are_right_whether_or_not_the_card_has_room(rows):
    check_transform(kronecker.transform, 300, rows, max(layout.COLUMNS), torch.float16, "cuda")
    check_rounding(kronecker.quantize, 300, rows, max(layout.COLUMNS), 8, torch.float16, "cuda")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("columns", [16, 128])
def test_a_token_that_is_not_finite_shows_and_spoils_no_other(value, columns, dtype, device):
    x, factors = normal(3, 36 * columns, dtype=dtype, device=device), dense_factors(36, columns, device)
    x[0] = 0
    clean = kronecker.quantize(x, factors, columns, 1.0, 8)
    x[1, 7] = value
    codes, scales = kronecker.quantize(x, factors, columns, 1.0, 8)
    assert not scales[1].isfinite() and scales[0] == 0 and not codes[0].any()
    assert torch.equal(codes[2], clean.codes[2]) and scales[2] == clean.scales[2]


def test_no_tokens_and_strided_tokens(dtype, device):
    x, factors = normal(4, 130, dtype=dtype, device=device)[:, 1:129:2], dense_factors(4, 16, device)
    assert torch.equal(kronecker.transform(x, factors, 16), kronecker.transform(x.clone(), factors, 16))
    assert kronecker.transform(x[:0], factors, 16).shape == (0, 64)
    assert kronecker.quantize(x[:0], factors, 16, 1.0, 4).codes.shape == (0, 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": 24}, "doesn't fit"),
        ({"columns": 0}, "doesn't fit"),
        ({"columns": 32}, "`factors` must be"),
        ({"x": torch.ones(64)}, "tokens, features"),
        ({"clip": float("nan")}, "clip"),
        ({"bits": 6}, "8 or 4 bits"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    arguments = {"x": normal(2, 64), "factors": dense_factors(4, 16, "cpu"), "columns": 16, "clip": 1.0, "bits": 8}
    with pytest.raises(InputError, match=message):
        kronecker.quantize(**arguments | change)
