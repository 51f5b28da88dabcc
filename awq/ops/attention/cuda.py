from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from awq.ops.cuda_support import addresses, aligned, declined, extension, launch

UNIT_BYTES = 2
NO_GRIDS = (0,) * 6


def cached_attention(q: Tensor, keys: Tensor, values: Tensor, *sequences_and_settings: Any) -> Tensor:
    caches = (*describe(aligned(keys), aligned(values)), *NO_GRIDS)
    return attend(q, caches, keys.shape, 16, *sequences_and_settings)


def describe(*caches: Tensor) -> list[Tensor | int]:
    """Each as the kernels take it: its address, and its strides in 16-bit units."""
    fields: list[Tensor | int] = []
    for cache in caches:
        fields += [cache, *(stride * cache.element_size() // UNIT_BYTES for stride in cache.stride()[:2])]
    return fields


def attend(
    q: Tensor,
    caches: Sequence[Tensor | int],
    cache_shape: Sequence[int],
    bits: int,
    query_starts: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_queries: int,
    causal: bool,
    window: int,
    scale: float,
    softcap: float,
) -> Tensor:
    native = extension(q.device, q.dtype)
    q, out = aligned(q), q.new_empty(q.shape)
    (tokens, heads, head_size), (slots, key_heads, _) = q.shape, cache_shape
    sizes = (tokens, len(key_starts), heads, key_heads, head_size, slots, bits, max_queries, window)
    settings = (scale, softcap, causal, q.dtype is torch.bfloat16)
    problem: tuple[Tensor | float, ...] = (out, *caches, query_starts, key_starts, key_lengths, *sizes, *settings)
    try:
        splits = native.attention_splits(*addresses(q, *problem), q.get_device())
    except ValueError as error:
        raise declined("cached_attention", error) from None
    partial = q.new_empty(tokens * heads * splits * (head_size + 1), dtype=torch.float32) if splits > 1 else None
    launch("cached_attention", q, *problem, splits, partial)
    return out
