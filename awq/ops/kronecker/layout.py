"""How both factors of a transform lie in memory, on every device. awq_cuda/transform/transform.h reads the same.

They are int32 words, so that casting a model leaves them alone: left and right in bf16, then both again in fp16. Each
is row-major, with zeros up to a whole number of tiles.
"""

import torch
from torch import Tensor
from torch.nn import functional

from awq.formats.plain import FACTOR_DTYPE

TILE = 16
DTYPES = (FACTOR_DTYPE, torch.float16)

# What the kernels take: the size of the right factor, and the most for the left.
COLUMNS = (16, 32, 64, 128)
MAX_ROWS = 256


def pack(left: Tensor, right: Tensor) -> Tensor:
    both = torch.cat([_padded(left).flatten(), _padded(right).flatten()])
    return torch.cat([both.to(dtype).view(torch.int32) for dtype in DTYPES])


def packed_size(rows: int, columns: int) -> int:
    """The factors' size in words, which is also their number of values in one dtype."""
    return _values(rows) + _values(columns)


def unpack(factors: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    left, right, _ = factors.view(FACTOR_DTYPE).split([_values(rows), _values(columns), packed_size(rows, columns)])
    return left.view(_tiled(rows), -1)[:rows, :rows], right.view(_tiled(columns), -1)[:columns, :columns]


def has_kernel(rows: int, columns: int) -> bool:
    return rows <= MAX_ROWS and columns in COLUMNS


def _tiled(size: int) -> int:
    return size + -size % TILE


def _values(size: int) -> int:
    return _tiled(size) ** 2


def _padded(factor: Tensor) -> Tensor:
    padding = _tiled(len(factor)) - len(factor)
    return functional.pad(factor, (0, padding, 0, padding))
