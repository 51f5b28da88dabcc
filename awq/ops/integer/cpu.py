"""The W4A8 and W4A4 matmul on the CPU."""

from torch import Tensor

from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.kronecker.cpu import factor_sizes

_launch = launcher("integer_matmul")


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, factors: Tensor, outputs: int, columns: int, clip: float, bits: int
) -> Tensor:
    tokens = x.shape[0]
    y = x.new_empty(tokens, outputs)
    _launch(
        (x, factors, packed, bias, y), tokens, outputs, *factor_sizes(x, columns), bits, dtype_number(x.dtype), clip
    )
    return y
