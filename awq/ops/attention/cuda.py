import torch
from torch import Tensor

from awq.ops.cuda_support import addresses, aligned, declined, extension, launch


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
    native = extension(q.device, q.dtype)
    q, keys, values = aligned(q), aligned(keys), aligned(values)
    out = q.new_empty(q.shape)
    tokens, heads, head_size = q.shape
    caches: tuple[Tensor | int, ...] = (keys, *keys.stride()[:2], values, *values.stride()[:2])
    sizes = (tokens, len(key_starts), heads, keys.shape[1], head_size, len(keys), max_queries, window)
    settings = (scale, softcap, causal, q.dtype is torch.bfloat16)
    problem: tuple[Tensor | float, ...] = (out, *caches, query_starts, key_starts, key_lengths, *sizes, *settings)
    try:
        splits = native.attention_splits(*addresses(q, *problem), q.get_device())
    except ValueError as error:
        raise declined("cached_attention", error) from None
    partial = q.new_empty(tokens * heads * splits * (head_size + 1), dtype=torch.float32) if splits > 1 else None
    launch("cached_attention", q, *problem, splits, partial)
    return out
