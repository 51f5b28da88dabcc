"""The Kronecker transform on the CPU."""

import torch
from torch import Tensor

from awq.errors import KernelError
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.kronecker import layout
from awq.ops.kronecker.reference import Tokens

_launch_transform = launcher("transform_tokens")
_launch_quantize = launcher("quantize_tokens")


def transform(x: Tensor, factors: Tensor, columns: int, scale: float) -> Tensor:
    y = x.new_empty(x.shape)
    _launch_transform((x, factors, y), len(x), *factor_sizes(x, columns), dtype_number(x.dtype), scale)
    return y


def quantize(x: Tensor, factors: Tensor, columns: int, clip: float, bits: int) -> Tokens:
    tokens = Tokens(x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32))
    _launch_quantize((x, factors, *tokens), len(x), *factor_sizes(x, columns), bits, dtype_number(x.dtype), clip)
    return tokens


def factor_sizes(x: Tensor, columns: int) -> tuple[int, int]:
    """The struct FactorSizes. The CPU kernels take more of them than `layout.has_kernel` promises."""
    if columns % layout.TILE:
        raise KernelError(
            f"The CPU kernels take no transform whose right factor has the size {columns}. "
            f"Use a multiple of {layout.TILE}."
        )
    return x.shape[1] // columns, columns
