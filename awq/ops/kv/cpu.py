"""The quantized cache on the CPU."""

from torch import Tensor

from awq.ops.attention.cpu import cached_attention
from awq.ops.cpu_structs import CpuAppend
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.kv_cache import LayerCache, cpu_grids, cpu_heads

_launch = launcher(CpuAppend)

quantized_attention = cached_attention  # one kernel reads both kinds of cache


def quantize_and_cache(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, key_offsets: Tensor, key_scales: Tensor, cache: LayerCache
) -> Tensor:
    tokens, heads, head_size = q.shape
    y = q.new_empty(tokens, heads, head_size)
    _launch(
        q=q,
        k=k,
        v=v,
        slots=slots,
        key_offsets=key_offsets,
        key_scales=key_scales,
        key_codes=cache.keys,
        key_grids=cache.key_grids,
        value_codes=cache.values,
        value_grids=cache.value_grids,
        y=y,
        tokens=tokens,
        heads=cpu_heads(cache, heads, head_size),
        grids=cpu_grids(cache, head_size),
        dtype=dtype_number(q.dtype),
    )
    return y
