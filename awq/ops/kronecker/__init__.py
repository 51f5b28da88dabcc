"""The Kronecker transform of [tokens, features]: each token, as a matrix X, becomes `left @ X @ right.T`.

`factors` comes from `pack`, and `columns` is the size of `right`.
"""

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.plain import ACTIVATION_BITS
from awq.ops.dispatch import check_floats, check_tensor, register, run_kernel
from awq.ops.kronecker import layout, reference
from awq.ops.kronecker.layout import unpack
from awq.ops.kronecker.reference import Tokens
from awq.ops.w4a16 import PACKED_ALIGNMENT
from awq.ops.w4a16.cuda import settle

__all__ = ["Tokens", "check_factors", "check_rounding", "pack", "packed_size", "quantize", "transform", "unpack"]


def pack(left: Tensor, right: Tensor) -> Tensor:
    """Both square bf16 factors as one tensor. A copy to a GPU must be followed by `settle`, as that of a weight is."""
    return settle(layout.pack(left, right))


def transform(x: Tensor, factors: Tensor, columns: int, scale: float = 1.0) -> Tensor:
    return _transform(x, factors, columns, scale)


def quantize(x: Tensor, factors: Tensor, columns: int, clip: float, bits: int) -> Tokens:
    """The transformed tokens as an integer matmul rounds them, in their plain order."""
    _check(x, factors, columns)
    check_rounding(clip, bits)
    if len(x) == 0:
        return reference.quantize(x, factors, columns, clip, bits)
    return run_kernel(reference.quantize, x.contiguous(), factors, columns, clip, bits)


def packed_size(features: int, columns: int) -> int:
    """The number of int32 words that `pack` gives."""
    if columns < 1 or features % columns:
        raise InputError(f"A transform with {columns} columns doesn't fit {features} features.")
    return layout.packed_size(features // columns, columns)


def check_factors(factors: Tensor, words: int, device: torch.device) -> None:
    check_tensor("factors", factors, (words,), torch.int32, device)
    if not factors.is_contiguous() or factors.data_ptr() % PACKED_ALIGNMENT:
        raise InputError("`factors` must be whole, as `pack` gives them.")


def check_rounding(clip: float, bits: int) -> None:
    if not 0 < clip <= 1 or bits not in ACTIVATION_BITS:
        raise InputError(f"Tokens are rounded with a clip in (0, 1] to 8 or 4 bits, not with {clip} to {bits}.")


def _check(x: Tensor, factors: Tensor, columns: int) -> None:
    check_floats("x", x, "tokens, features")
    check_factors(factors, packed_size(x.shape[1], columns), x.device)


def _run(x: Tensor, factors: Tensor, columns: int, scale: float) -> Tensor:
    _check(x, factors, columns)
    return run_kernel(reference.transform, x.contiguous(), factors, columns, scale) if len(x) else _fake(x)


def _fake(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


_transform = register("kronecker", "(Tensor x, Tensor factors, int columns, float scale) -> Tensor", _run, _fake)
