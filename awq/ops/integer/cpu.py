"""The W4A8 and W4A4 matmul on the CPU."""

from torch import Tensor

from awq.ops.cpu_structs import CpuIntegerMatmul
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.kronecker.cpu import factor_sizes
from awq.ops.w4a16.weight import PackedWeight

_launch = launcher(CpuIntegerMatmul)


def linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, factors: Tensor, columns: int, clip: float, bits: int
) -> Tensor:
    tokens, outputs = x.shape[0], weight.shape.outputs
    y = x.new_empty(tokens, outputs)
    _launch(
        x=x,
        factors=factors,
        weight=weight.words,
        bias=bias,
        y=y,
        tokens=tokens,
        outputs=outputs,
        sizes=factor_sizes(x, columns),
        bits=bits,
        dtype=dtype_number(x.dtype),
        clip=clip,
    )
    return y
