"""The Kronecker transform on the CPU."""

import torch
from torch import Tensor

from awq.errors import KernelError
from awq.ops.cpu_structs import CpuFactorSizes, CpuRounding, CpuTransform
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.kronecker import layout
from awq.ops.kronecker.reference import Tokens

_launch_transform = launcher(CpuTransform)
_launch_quantize = launcher(CpuRounding)


def transform(x: Tensor, factors: Tensor, columns: int, scale: float) -> Tensor:
    y = x.new_empty(x.shape)
    sizes, dtype = factor_sizes(x, columns), dtype_number(x.dtype)
    _launch_transform(x=x, factors=factors, y=y, tokens=x.shape[0], sizes=sizes, dtype=dtype, scale=scale)
    return y


def quantize(x: Tensor, factors: Tensor, columns: int, clip: float, bits: int) -> Tokens:
    tokens = x.shape[0]
    codes, scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(tokens, dtype=torch.float32)
    _launch_quantize(
        x=x,
        factors=factors,
        codes=codes,
        scales=scales,
        tokens=tokens,
        sizes=factor_sizes(x, columns),
        bits=bits,
        dtype=dtype_number(x.dtype),
        clip=clip,
    )
    return Tokens(codes, scales)


def factor_sizes(x: Tensor, columns: int) -> CpuFactorSizes:
    """The orders of the two factors. The CPU kernels take more of them than `layout.has_kernel` promises."""
    if columns % layout.TILE:
        raise KernelError(
            f"The CPU kernels take no transform whose right factor has the size {columns}. "
            f"Use a multiple of {layout.TILE}."
        )
    return CpuFactorSizes(x.shape[1] // columns, columns)
