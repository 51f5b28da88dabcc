"""The Kronecker transform on a GPU. awq_cuda/common/tokens.cuh draws the rounded tokens."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from awq.errors import KernelError
from awq.ops.cuda_structs import CudaTransform
from awq.ops.cuda_support import VECTOR_BYTES, launcher
from awq.ops.kronecker import layout
from awq.ops.kronecker.reference import Tokens, highest_code

SPARE_SCALES = 256  # a matmul reads those of a whole CTA tile


class _Outputs(enum.IntEnum):
    VALUES = 0
    ROUNDED_VALUES = 1
    BYTES = 2
    NIBBLES = 3


class PackedTokens(NamedTuple):
    """Rounded tokens as the integer matmuls read them."""

    codes: Tensor  # int8 [T, K], or [T, K / 2] as nibbles
    scales: Tensor  # int32 [T + SPARE_SCALES, 2]: the bits of the fp32 scale, and the sum of the codes
    nibbles: bool

    def unpack(self) -> Tokens:
        vectors = self.codes.unflatten(1, (-1, 1, 16))
        if self.nibbles:
            vectors = torch.cat([vectors << 4, vectors], dim=2) >> 4
        codes = vectors.unflatten(3, (8, 2)).transpose(3, 4).flatten(1)
        return Tokens(codes, self.scales[: len(codes), 0].view(torch.float32).contiguous())


def transform(x: Tensor, factors: Tensor, columns: int, scale: float) -> Tensor:
    y = torch.empty_like(x)
    _launch(x, factors, y, None, columns, _Outputs.VALUES, scale, 0)
    return y


def quantize(x: Tensor, factors: Tensor, columns: int, clip: float, bits: int) -> Tokens:
    return packed_tokens(x, factors, columns, clip, bits, nibbles=False).unpack()


def packed_tokens(x: Tensor, factors: Tensor, columns: int, clip: float, bits: int, nibbles: bool) -> PackedTokens:
    tokens, features = x.shape
    codes = x.new_empty(tokens, features // 2 if nibbles else features, dtype=torch.int8)
    scales = x.new_empty(tokens + SPARE_SCALES, 2, dtype=torch.int32)
    result = _Outputs.NIBBLES if nibbles else _Outputs.BYTES
    _launch(x, factors, codes, scales, columns, result, *_grid(clip, bits))
    return PackedTokens(codes, scales, nibbles)


def rounded_values(x: Tensor, factors: Tensor, columns: int, clip: float, bits: int) -> Tensor:
    """Each code times its token's scale, in x's dtype."""
    y = torch.empty_like(x)
    _launch(x, factors, y, None, columns, _Outputs.ROUNDED_VALUES, *_grid(clip, bits))
    return y


def _grid(clip: float, bits: int) -> tuple[float, int]:
    top = highest_code(bits)
    return clip / top, top


def _launch(
    x: Tensor, factors: Tensor, y: Tensor, scales: Tensor | None, columns: int, result: _Outputs, scale: float, top: int
) -> None:
    (tokens, features), dtype = x.shape, x.dtype
    rows = features // columns
    if not layout.has_kernel(rows, columns):
        raise KernelError(
            f"There is no CUDA transform for factors of {rows} and {columns}. "
            f"Use a size that is at most {layout.MAX_ROWS} times one of {layout.COLUMNS}."
        )
    start = launcher("kronecker", CudaTransform, x.device, dtype)
    if x.data_ptr() % VECTOR_BYTES:  # x is contiguous, so this is all that `aligned` would find, and cheaper
        x = x.clone()
    own_factors = factors.data_ptr() + layout.DTYPES.index(dtype) * factors.nbytes // len(layout.DTYPES)
    start(
        x=x,
        factors=own_factors,
        y=y,
        token_scales=scales,
        tokens=tokens,
        rows=rows,
        columns=columns,
        result=result,
        scale=scale,
        highest_code=top,
        bfloat16=dtype is torch.bfloat16,
    )
