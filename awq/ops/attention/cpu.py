"""Attention on the CPU, over a plain cache or a quantized one."""

from torch import Tensor

from awq.ops.attention.reference import AttentionParams
from awq.ops.cpu_structs import CpuAttention
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.kv_cache import LayerCache, cpu_grids, cpu_heads

_launch = launcher(CpuAttention)


def cached_attention(q: Tensor, cache: LayerCache, params: AttentionParams) -> Tensor:
    tokens, heads, head_size = q.shape
    y = q.new_empty(tokens, heads, head_size)
    _launch(
        q=q,
        keys=cache.keys,
        key_grids=cache.key_grids,
        values=cache.values,
        value_grids=cache.value_grids,
        query_starts=params.query_starts,
        key_starts=params.key_starts,
        key_lengths=params.key_lengths,
        pages=params.pages,
        sinks=params.sinks,
        y=y,
        tokens=tokens,
        heads=cpu_heads(cache, heads, head_size),
        grids=cpu_grids(cache, head_size),
        sequences=params.key_starts.numel(),
        page_count=params.page_count,
        max_queries=params.max_queries,
        causal=params.causal,
        window=params.window,
        dtype=dtype_number(q.dtype),
        scale=params.scale,
        softcap=params.softcap,
    )
    return y
