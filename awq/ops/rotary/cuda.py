"""The rotary embedding and the cache write on a GPU."""

import torch
from torch import Tensor

from awq.ops.cuda_structs import CudaRotary
from awq.ops.cuda_support import launcher
from awq.ops.kv_cache import LayerCache, cuda_cache


def rotate_and_cache(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    cache: LayerCache,
    interleaved: bool,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
) -> Tensor:
    (tokens, features), (known_positions, rotated) = qkv.shape, cos_sin.shape
    cache_slots, key_heads, head_size = cache.keys.shape
    heads = features // head_size - 2 * key_heads
    q = qkv.new_empty(tokens, heads, head_size)
    launcher("rotate_and_cache", CudaRotary, qkv.device, qkv.dtype)(
        qkv=qkv,
        positions=positions,
        slots=slots,
        cos_sin=cos_sin,
        query_norm=query_norm,
        key_norm=key_norm,
        q=q,
        keys=cuda_cache(cache.keys),
        values=cuda_cache(cache.values),
        tokens=tokens,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        rotated=rotated,
        table_rows=known_positions,
        cache_slots=cache_slots,
        eps=eps,
        interleaved=interleaved,
        bfloat16=qkv.dtype is torch.bfloat16,
    )
    return q
