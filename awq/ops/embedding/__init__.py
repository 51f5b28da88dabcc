"""An embedding: rows of a weight that `w4a16.pack` has packed, so a tied head can multiply by the same words."""

from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.ops import w4a16
from awq.ops.dispatch import register, run_kernel, warn_of_slow_path
from awq.ops.embedding import reference
from awq.ops.w4a16.weight import PackedWeight, schema, unflatten

__all__ = ["gather"]


def gather(rows: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    """Maps int32 or int64 `rows` [...] to [..., inputs], each value rounded once. An unknown row gives NaN."""
    return _gather(rows, dtype, *weight.flatten())


def _run(rows: Tensor, dtype: torch.dtype, *flattened: Any) -> Tensor:
    weight = unflatten(*flattened)
    if rows.dtype not in (torch.int32, torch.int64) or not dtype.is_floating_point:
        raise InputError(f"An embedding maps int32 or int64 to floats, not {rows.dtype} to {dtype}.")
    w4a16.check_words(weight, rows.device, w4a16.packed_size(rows.device, weight.spec, weight.shape))
    if not rows.numel():
        return _fake(rows, dtype, *flattened)
    if w4a16.group_padding(weight.spec, weight.shape):
        warn_of_slow_path(f"The embedding's kernels take groups that are multiples of {w4a16.GROUP_MULTIPLE}. Use one.")
        return reference.gather(rows, weight, dtype)
    return run_kernel(reference.gather, rows.long().contiguous(), weight, dtype)


def _fake(rows: Tensor, dtype: torch.dtype, words: Tensor, outputs: int, inputs: int, *_: int) -> Tensor:
    return rows.new_empty((*rows.shape, inputs), dtype=dtype)


_gather = register("gather", f"(Tensor rows, ScalarType dtype, {schema('weight')}) -> Tensor", _run, _fake)
