"""A cache of keys and values in 8 or 4 bits, quantized on append and read as it lies.

Keys and values each have two tensors, with any strides but the last:

    codes  uint8 [slots, key heads, D * bits / 8]
    grids  [slots, key heads, 2], a scale and a centre, of the type that `grid_dtype` gives

A value is (code - 2^(bits - 1)) * scale + centre. In each 16 bytes of codes, the little-endian 16-bit unit u holds in
its n-th field, from the low bits, the code of value 8 n + u. So one shift and one mask give eight neighbours.
"""

from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.ops.attention import run_on_sequences
from awq.ops.attention.reference import AttentionParams
from awq.ops.dispatch import check_floats, check_tensor, register, run_kernel
from awq.ops.kv import reference
from awq.ops.kv_cache import LayerCache

BITS = (8, 4)
HEAD_SIZES = range(32, 257, 32)


def grid_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of a cache's grids, for activations of this type."""
    return torch.float16 if dtype is torch.float16 else torch.bfloat16


def quantize_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    key_offsets: Tensor,
    key_scales: Tensor,
    key_codes: Tensor,
    key_grids: Tensor,
    value_codes: Tensor,
    value_grids: Tensor,
) -> Tensor:
    """Writes H((k - offsets) / scales) and v to the cache, and returns H(q * scales). H is `reference.hadamard`.

    q            [tokens, heads, D], after the rotary embedding
    k, v         [tokens, key heads, D]
    slots        int32 [tokens], rows of the cache; a token whose slot lies outside it is not cached
    key_offsets  fp32 [key heads, D]; they shift all of a query's scores alike, so must be 0 with a cap or sinks
    key_scales   fp32 [key heads, D], not 0
    """
    return _quantize_and_cache(q, k, v, slots, key_offsets, key_scales, key_codes, key_grids, value_codes, value_grids)


def quantized_attention(
    q: Tensor,
    key_codes: Tensor,
    key_grids: Tensor,
    value_codes: Tensor,
    value_grids: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_queries: int,
    causal: bool = True,
    window: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    pages: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`cached_attention`, for the queries and the cache that `quantize_and_cache` makes."""
    check_floats("q", q, "tokens, heads, head size")
    scale = q.shape[2] ** -0.5 if scale is None else scale
    cache, indices = (key_codes, key_grids, value_codes, value_grids), (query_starts, key_starts, key_lengths)
    return _quantized_attention(q, *cache, *indices, max_queries, causal, window, scale, softcap, pages, sinks)


def _checked_cache(
    q: Tensor, key_codes: Tensor, key_grids: Tensor, value_codes: Tensor, value_grids: Tensor
) -> LayerCache:
    check_floats("q", q, "tokens, heads, head size")
    _, heads, size = q.shape
    if size not in HEAD_SIZES:
        raise InputError(f"A quantized cache takes heads of 32 to 256 values in steps of 32, not {size}.")
    if key_codes.dim() != 3 or key_codes.shape[2] not in (widths := [size * bits // 8 for bits in BITS]):
        shapes = " or ".join(f"[slots, key heads, {width}]" for width in widths)
        raise InputError(f"`key_codes` must be {shapes}, not {list(key_codes.shape)}.")
    slots, key_heads, _ = key_codes.shape
    if key_heads == 0 or heads % key_heads:
        raise InputError(f"{key_heads} key heads don't divide {heads} query heads.")
    for half, codes, grids in (("key", key_codes, key_grids), ("value", value_codes, value_grids)):
        check_tensor(f"{half}_codes", codes, key_codes.shape, torch.uint8, q.device)
        check_tensor(f"{half}_grids", grids, (slots, key_heads, 2), grid_dtype(q.dtype), q.device)
        if codes.stride(2) != 1 or grids.stride(2) != 1:
            raise InputError(f"The last axis of `{half}_codes` and of `{half}_grids` must be contiguous.")
    return LayerCache(key_codes, value_codes, key_grids, value_grids)


def _append(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, key_offsets: Tensor, key_scales: Tensor, *tensors: Tensor
) -> Tensor:
    cache = _checked_cache(q, *tensors)
    tokens, key_shape = q.shape[0], (cache.keys.shape[1], q.shape[2])
    for name, rows in (("k", k), ("v", v)):
        check_tensor(name, rows, (tokens, *key_shape), q.dtype, q.device)
    for name, factors in (("key_offsets", key_offsets), ("key_scales", key_scales)):
        check_tensor(name, factors, key_shape, torch.float32, q.device)
    check_tensor("slots", slots, q.shape[:1], torch.int32, q.device)
    if tokens == 0:
        return q.new_empty(q.shape)
    inputs = (tensor.contiguous() for tensor in (q, k, v, slots, key_offsets, key_scales))
    return run_kernel(reference.quantize_and_cache, *inputs, cache)


def _attend(
    q: Tensor, key_codes: Tensor, key_grids: Tensor, value_codes: Tensor, value_grids: Tensor, *params: Any
) -> Tensor:
    cache = _checked_cache(q, key_codes, key_grids, value_codes, value_grids)
    return run_on_sequences(reference.quantized_attention, q, cache, AttentionParams(*params))


_quantize_and_cache = register(
    "quantize_and_cache",
    "(Tensor q, Tensor k, Tensor v, Tensor slots, Tensor key_offsets, Tensor key_scales, Tensor(a!) key_codes, "
    "Tensor(b!) key_grids, Tensor(c!) value_codes, Tensor(d!) value_grids) -> Tensor",
    _append,
    lambda q, *_: q.new_empty(q.shape),
    ["key_codes", "key_grids", "value_codes", "value_grids"],
)
_quantized_attention = register(
    "quantized_attention",
    "(Tensor q, Tensor key_codes, Tensor key_grids, Tensor value_codes, Tensor value_grids, Tensor query_starts, "
    "Tensor key_starts, Tensor key_lengths, SymInt max_queries, bool causal, int window, float scale, float softcap, "
    "Tensor? pages, Tensor? sinks) -> Tensor",
    _attend,
    lambda q, *_: q.new_empty(q.shape),
)
