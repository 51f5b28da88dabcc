"""Attention on the CPU."""

from torch import Tensor

from awq.ops.cpu_support import dtype_number, heads, launcher

_launch = launcher("cached_attention")


def cached_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_queries: int,
    causal: bool,
    window: int,
    scale: float,
    softcap: float,
) -> Tensor:
    y = q.new_empty(q.shape)
    tensors = (q, keys, values, query_starts, key_starts, key_lengths, y)
    sizes = (len(q), *heads(q, keys, values), len(key_starts), max_queries)
    _launch(tensors, *sizes, causal, window, dtype_number(q.dtype), scale, softcap)
    return y
