"""The rotary embedding and the cache write on the CPU."""

from torch import Tensor

from awq.ops.cpu_support import dtype_number, heads, launcher

_launch = launcher("rotate_and_cache")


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
    (tokens, features), (_, key_heads, head_size) = qkv.shape, keys.shape
    q = qkv.new_empty(tokens, features // head_size - 2 * key_heads, head_size)
    tensors = (qkv, positions, slots, cos_sin, keys, values, query_norm, key_norm, q)
    _launch(tensors, tokens, *heads(q, keys, values), *cos_sin.shape, interleaved, dtype_number(qkv.dtype), eps)
    return q
