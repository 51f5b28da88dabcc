"""The quantized cache on a GPU."""

import torch
from torch import Tensor

from awq.errors import KernelError
from awq.ops.attention.cuda import attend
from awq.ops.attention.reference import AttentionParams
from awq.ops.cuda_structs import CudaAppend
from awq.ops.cuda_support import VECTOR_BYTES, is_aligned, launcher
from awq.ops.kv_cache import LayerCache, cuda_cache

GRID_BYTES = 4

_ALIGNMENTS = (VECTOR_BYTES, VECTOR_BYTES, GRID_BYTES, GRID_BYTES)  # of a LayerCache's tensors


def quantize_and_cache(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, key_offsets: Tensor, key_scales: Tensor, cache: LayerCache
) -> Tensor:
    _check_alignment(cache)
    (tokens, heads, head_size), (cache_slots, key_heads, _) = q.shape, cache.keys.shape
    rotated = q.new_empty(tokens, heads, head_size)
    launcher("quantize_and_cache", CudaAppend, q.device, q.dtype)(
        q=q,
        k=k,
        v=v,
        slots=slots,
        key_offsets=key_offsets,
        key_scales=key_scales,
        rotated_q=rotated,
        keys=cuda_cache(cache.keys),
        values=cuda_cache(cache.values),
        key_grids=cuda_cache(cache.key_grids),
        value_grids=cuda_cache(cache.value_grids),
        tokens=tokens,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        cache_slots=cache_slots,
        bits=cache.code_bits(head_size),
        bfloat16=q.dtype is torch.bfloat16,
    )
    return rotated


def quantized_attention(q: Tensor, cache: LayerCache, params: AttentionParams) -> Tensor:
    _check_alignment(cache)
    return attend(q, cache, params, cache.code_bits(q.shape[2]))


def _check_alignment(cache: LayerCache) -> None:
    for tensor, boundary in zip(cache, _ALIGNMENTS, strict=True):
        if tensor is not None and not is_aligned(tensor, boundary):
            raise KernelError(
                f"Codes must start on {VECTOR_BYTES}-byte boundaries, and grids on {GRID_BYTES}-byte ones."
            )
