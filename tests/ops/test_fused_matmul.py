"""The decode matmul with a gate or a norm fused in, against the plain PyTorch ops in turn."""

import random

import pytest
import torch
from support.every_plan import gpu
from support.fused_cases import check_gate, check_norm, needs_hopper

from awq.errors import InputError, KernelError
from awq.formats.plain import QuantizedWeight
from awq.ops import cuda_support, w4a16
from awq.ops.w4a16 import fused
from awq.quant.choices import BITS

SHAPES = [(64, 64), (4096, 1024), (9728, 896), (28672, 256), (37888, 128)]  # one cover of the card, or several


def cases(seed):
    rng = random.Random(seed)
    for outputs, inputs in [*SHAPES, *((64 * rng.randint(1, 40), 64 * rng.randint(1, 40)) for _ in range(12))]:
        for tokens in (1, rng.randint(2, 8), rng.randint(9, 16)):
            yield tokens, outputs, inputs, rng.choice([32, 64, inputs]), rng.choice(BITS), rng.random() < 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", cuda_support.DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["silu", "gelu_tanh", None])
def test_a_deferred_norm_is_finished_and_the_gate_applied(kind, dtype):
    needs_hopper()
    for case in cases(0):
        check_gate(*case, kind, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", cuda_support.DTYPES, ids=str)
def test_the_result_joins_the_residual_and_is_normed(dtype):
    needs_hopper()
    for case in cases(1):
        check_norm(*case, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("residual", "norm"), [(1e4, 300.0), (1.0, 1e-7), (1.0, 0.0)])
def test_fp16_neither_overflows_nor_underflows_before_the_norm_is_finished(residual, norm):
    needs_hopper()
    check_norm(3, 256, 128, 64, 4, False, torch.float16, residual, norm)


@pytest.mark.gpu
def test_what_it_cant_take_is_refused():
    needs_hopper()
    weight, x = w4a16.pack(QuantizedWeight.random(64, 128, 64, gpu())), torch.ones(17, 128, device=gpu()).half()
    assert fused.takes(weight, 16, x.dtype) and not fused.takes(weight, 16, torch.float32)
    assert not fused.takes(w4a16.pack(QuantizedWeight.random(96, 128, 64, gpu())), 1, x.dtype)
    with pytest.raises(KernelError, match="17 x 128 x 64"):
        fused.linear(x, weight, None)
    with pytest.raises(InputError, match="residual"):
        fused.linear_add_norm(x[:2], weight, None, x[:2, :64], x[0, :64].float(), 1e-6)


def test_a_cpu_has_none():
    assert not fused.takes(w4a16.pack(QuantizedWeight.random(64, 128, 64)), 1, torch.float16)
