"""Everything between the q/k/v matmul and attention, as one op."""

import torch
from torch import Tensor

from awq.errors import InputError
from awq.ops.dispatch import check_floats, check_tensor, register, run_kernel
from awq.ops.kv_cache import LayerCache
from awq.ops.rotary import reference


def rotate_and_cache(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    keys: Tensor,
    values: Tensor,
    interleaved: bool = False,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """Rotates queries and keys, writes keys and values to the cache, and returns the queries [tokens, heads, D].

    qkv          [tokens, (heads + 2 * key heads) * D]
    positions    int32 [tokens], rows of `cos_sin`; one outside it is clamped, and its token is not cached
    slots        int32 [tokens], rows of the cache; a token whose slot lies outside it is not cached
    cos_sin      fp32 [positions, R], R / 2 cosines and then the sines; a head's last D - R values don't turn
    keys, values [slots, key heads, D], with any strides but the last
    interleaved  whether value i turns with its neighbour, rather than with value i + R / 2
    *_norm       fp32 [D], the weights of an RMSNorm over each head, which comes first
    """
    return _rotate_and_cache(qkv, positions, slots, cos_sin, keys, values, interleaved, query_norm, key_norm, eps)


def _run(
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
    device = qkv.device
    check_floats("qkv", qkv, "tokens, features")
    check_floats("keys", keys, "slots, key heads, head size")
    check_floats("cos_sin", cos_sin, "positions, rotated values")
    (tokens, features), (known_positions, rotated) = qkv.shape, cos_sin.shape
    _, key_heads, head_size = cache_shape = keys.shape
    for name, cache in (("keys", keys), ("values", values)):
        check_tensor(name, cache, cache_shape, qkv.dtype, device)
        if cache.stride(2) != 1:
            raise InputError(f"`{name}` is written in place, so its last axis must be contiguous.")
    for name, index in (("positions", positions), ("slots", slots)):
        check_tensor(name, index, (tokens,), torch.int32, device)
    for name, norm in (("query_norm", query_norm), ("key_norm", key_norm)):
        if norm is not None:
            check_tensor(name, norm, [head_size], torch.float32, device)
    check_tensor("cos_sin", cos_sin, (known_positions, rotated), torch.float32, device)
    if known_positions == 0 or rotated % 2 or rotated > head_size:
        raise InputError(f"`cos_sin` needs rows of an even length up to {head_size}, not {list(cos_sin.shape)}.")
    if features % head_size or features <= 2 * key_heads * head_size:
        raise InputError(f"{features} features aren't queries and twice {key_heads} heads of {head_size}.")
    if tokens == 0:
        return _fake(qkv, positions, slots, cos_sin, keys)
    inputs = qkv.contiguous(), positions.contiguous(), slots.contiguous(), cos_sin.contiguous()
    norms = [None if norm is None else norm.contiguous() for norm in (query_norm, key_norm)]
    return run_kernel(reference.rotate_and_cache, *inputs, LayerCache(keys, values), interleaved, *norms, eps)


def _fake(qkv: Tensor, positions: Tensor, slots: Tensor, cos_sin: Tensor, keys: Tensor, *_: object) -> Tensor:
    return qkv.new_empty(qkv.shape[0], qkv.shape[1] // keys.shape[2] - 2 * keys.shape[1], keys.shape[2])


_rotate_and_cache = register(
    "rotate_and_cache",
    "(Tensor qkv, Tensor positions, Tensor slots, Tensor cos_sin, Tensor(a!) keys, Tensor(b!) values, "
    "bool interleaved, Tensor? query_norm, Tensor? key_norm, float eps) -> Tensor",
    _run,
    _fake,
    ["keys", "values"],
)
