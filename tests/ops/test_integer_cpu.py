import pytest
import torch
from support.cpu_checks import assert_same
from support.cpu_integer_checks import CHECKS, identity, packed
from support.matmuls import normal

from awq.errors import KernelError
from awq.formats.plain import QuantizedWeight
from awq.ops import integer, w4a16
from awq.ops.cpu_structs import CpuFactorSizes, CpuIntegerMatmul
from awq.ops.cpu_support import launcher
from awq.ops.hadamard.matrices import rotation_factors
from awq.ops.kronecker.cpu import transform
from awq.ops.tape import Tape


@pytest.mark.parametrize("check", CHECKS)
def test_kernel(instruction_set, check):
    check()


def test_a_tape_replays_the_matmul_on_new_tokens():
    weight, (factors, columns) = w4a16.pack(QuantizedWeight.random(40, 192, 192)), packed(*rotation_factors(192))
    x, bias, tape = normal(2, 192), normal(40), Tape()
    with tape.recording():
        y = integer.linear(x, weight, bias, factors, columns, 0.9, 4)
    x.copy_(normal(2, 192, seed=1))
    tape.replay()
    assert_same(y, integer.linear(x, weight, bias, factors, columns, 0.9, 4))


def test_a_right_factor_that_fills_no_vector_is_declined():
    with pytest.raises(KernelError, match="multiple of 16"):
        transform(torch.ones(1, 24), *identity(3, 8), 1.0)


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": 0},
        *({"sizes": CpuFactorSizes(*sizes)} for sizes in [(0, 16), (4097, 16), (4, 8)]),
        {"bits": 3},
        {"clip": 0},
    ],
    ids=str,
)
def test_the_extension_refuses_bad_arguments(change):
    launch, words = launcher(CpuIntegerMatmul), w4a16.pack(QuantizedWeight.random(16, 64, 64)).words
    fields = {"x": torch.ones(64), "factors": identity(4, 16)[0], "weight": words, "bias": None, "y": torch.empty(16)}
    fields |= {"tokens": 1, "outputs": 16, "sizes": CpuFactorSizes(4, 16), "bits": 8, "dtype": 0, "clip": 1}
    launch(**fields)
    with pytest.raises(ValueError, match="doesn't take"):
        launch(**fields | change)
