import torch
from torch import Tensor

from awq.ops.cuda_support import launch


def rotate_and_cache(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    keys: Tensor,
    values: Tensor,
    interleaved: bool,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
) -> Tensor:
    cache_slots, key_heads, head_size = keys.shape
    tokens, heads = len(qkv), qkv.shape[1] // head_size - 2 * key_heads
    q = qkv.new_empty(tokens, heads, head_size)
    caches: tuple[Tensor | int, ...] = (keys, *keys.stride()[:2], values, *values.stride()[:2])
    sizes = (tokens, heads, key_heads, head_size, cos_sin.shape[1], len(cos_sin), cache_slots)
    settings = (eps, interleaved, qkv.dtype is torch.bfloat16)
    launch("rotate_and_cache", qkv, positions, slots, cos_sin, query_norm, key_norm, q, *caches, *sizes, *settings)
    return q
