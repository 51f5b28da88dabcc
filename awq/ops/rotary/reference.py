"""The rotary embedding and the cache write in plain PyTorch."""

import torch
from torch import Tensor

from awq.ops.kv_cache import LayerCache
from awq.ops.norm.reference import rms_norm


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
    cache_slots, key_heads, head_size = cache.keys.shape
    heads = qkv.unflatten(1, (-1, head_size))
    q, k, v = heads.split([heads.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)
    known_positions = positions.clamp(0, len(cos_sin) - 1)
    cos, sin = cos_sin[known_positions, None].chunk(2, dim=-1)

    def rotate(x: Tensor, norm: Tensor | None) -> Tensor:
        x = x.float() if norm is None else rms_norm(x.float(), None, norm, eps)
        return turn(x, cos, sin, interleaved).to(qkv.dtype)

    written = (known_positions == positions) & (slots >= 0) & (slots < cache_slots)
    cache.keys[slots[written]] = rotate(k, key_norm)[written]
    cache.values[slots[written]] = v[written]
    return rotate(q, query_norm)


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates the first channels of x [..., head size] in pairs, by the angles of `cos` and `sin` [..., pairs]."""
    turning, still = x.tensor_split([2 * cos.shape[-1]], dim=-1)
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, dim=-1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2).flatten(-2)
    return torch.cat([turned, still], dim=-1)
