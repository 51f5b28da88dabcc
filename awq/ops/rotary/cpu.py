"""The rotary embedding and the cache write on the CPU."""

from torch import Tensor

from awq.ops.cpu_structs import CpuRotary
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.kv_cache import LayerCache, cpu_heads

_launch = launcher(CpuRotary)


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
    _, key_heads, head_size = cache.keys.shape
    heads = features // head_size - 2 * key_heads
    q = qkv.new_empty(tokens, heads, head_size)
    _launch(
        qkv=qkv,
        positions=positions,
        slots=slots,
        cos_sin=cos_sin,
        keys=cache.keys,
        values=cache.values,
        query_norm=query_norm,
        key_norm=key_norm,
        q=q,
        tokens=tokens,
        heads=cpu_heads(cache, heads, head_size),
        known_positions=known_positions,
        rotated=rotated,
        interleaved=interleaved,
        dtype=dtype_number(qkv.dtype),
        eps=eps,
    )
    return q
