"""Attention on a GPU."""

from typing import Any

import torch
from torch import Tensor

from awq.errors import AWQError
from awq.ops.attention.reference import AttentionParams
from awq.ops.cuda_structs import CudaAttention
from awq.ops.cuda_support import aligned, declined, launcher
from awq.ops.kv_cache import LayerCache, cuda_cache

PLAIN_BITS = 16


def cached_attention(q: Tensor, cache: LayerCache, params: AttentionParams) -> Tensor:
    return attend(q, LayerCache(aligned(cache.keys), aligned(cache.values)), params, PLAIN_BITS)


def attend(q: Tensor, cache: LayerCache, params: AttentionParams, bits: int) -> Tensor:
    """Attention over an aligned cache, plain or quantized."""
    (tokens, heads, head_size), (slots, key_heads, _), device, dtype = q.shape, cache.keys.shape, q.device, q.dtype
    choose_splits = launcher("attention_splits", CudaAttention, device, dtype, refusal=_declined)
    out = q.new_empty(tokens, heads, head_size)
    problem: dict[str, Any] = {
        "q": aligned(q),
        "out": out,
        "keys": cuda_cache(cache.keys),
        "values": cuda_cache(cache.values),
        "key_grids": cuda_cache(cache.key_grids),
        "value_grids": cuda_cache(cache.value_grids),
        "query_starts": params.query_starts,
        "key_starts": params.key_starts,
        "key_lengths": params.key_lengths,
        "pages": params.pages,
        "sinks": params.sinks,
        "tokens": tokens,
        "sequences": params.key_starts.numel(),
        "heads": heads,
        "key_heads": key_heads,
        "head_size": head_size,
        "cache_slots": slots,
        "bits": bits,
        "page_count": params.page_count,
        "max_queries": params.max_queries,
        "window": params.window,
        "scale": params.scale,
        "softcap": params.softcap,
        "causal": params.causal,
        "bfloat16": dtype is torch.bfloat16,
    }
    splits = choose_splits(**problem, splits=1, partial=None)
    partial = q.new_empty(tokens * heads * splits * (head_size + 1), dtype=torch.float32) if splits > 1 else None
    launcher("cached_attention", CudaAttention, device, dtype)(**problem, splits=splits, partial=partial)
    return out


def _declined(_: str, error: Exception) -> AWQError:
    return declined("cached_attention", error)
