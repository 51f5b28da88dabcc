from typing import Any

import torch
from torch import Tensor

from awq.errors import KernelError
from awq.ops.attention.cuda import attend, describe
from awq.ops.cuda_support import VECTOR_BYTES, is_aligned, launch
from awq.ops.kv.reference import bits_of

GRID_BYTES = 4


def quantize_and_cache(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, key_offsets: Tensor, key_scales: Tensor, *cache: Tensor
) -> Tensor:
    rotated, (tokens, heads, head_size) = q.new_empty(q.shape), q.shape
    sizes = tokens, heads, k.shape[1], head_size, len(cache[0]), bits_of(cache[0], head_size)
    inputs = k, v, slots, key_offsets, key_scales
    launch("quantize_and_cache", q, *inputs, rotated, *_describe(*cache), *sizes, q.dtype is torch.bfloat16)
    return rotated


def quantized_attention(
    q: Tensor, key_codes: Tensor, key_grids: Tensor, value_codes: Tensor, value_grids: Tensor, *rest: Any
) -> Tensor:
    caches = _describe(key_codes, key_grids, value_codes, value_grids)
    return attend(q, caches, key_codes.shape, bits_of(key_codes, q.shape[2]), *rest)


def _describe(key_codes: Tensor, key_grids: Tensor, value_codes: Tensor, value_grids: Tensor) -> list[Tensor | int]:
    for codes, grids in ((key_codes, key_grids), (value_codes, value_grids)):
        if not is_aligned(codes) or not is_aligned(grids, GRID_BYTES):
            raise KernelError(
                f"Codes must start on {VECTOR_BYTES}-byte boundaries, and grids on {GRID_BYTES}-byte ones."
            )
    return describe(key_codes, value_codes, key_grids, value_grids)
