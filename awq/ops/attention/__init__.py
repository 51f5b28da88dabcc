"""Attention over packed sequences of different lengths, with no padding and no matrix of scores in memory."""

import math

import torch
from torch import Tensor

from awq.errors import InputError
from awq.ops.attention import reference
from awq.ops.dispatch import check_floats, check_tensor, register, run_kernel


def cached_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_queries: int,
    causal: bool = True,
    window: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Tensor:
    """Attention for B sequences, whose queries stand at the positions of their last keys. Returns [tokens, heads, D].

    q             [tokens, heads, D]
    keys, values  [slots, key heads, D], with any strides but the last; the key heads divide the heads
    query_starts  int32 [B + 1], from 0 to `tokens`
    key_starts    int32 [B], each sequence's first slot
    key_lengths   int32 [B]
    max_queries   at least the longest sequence's number of queries; with 1, the decode kernel runs
    window        a query sees only keys fewer than this many positions away; 0 for all
    scale         of the scores; 1 / sqrt(D) by default
    softcap       scores become softcap * tanh(score / softcap); 0 for none

    The index tensors are read on the device, and clamped to the tensors. A query that sees no key gives zeros.
    """
    check_floats("q", q, "tokens, heads, head size")
    scale = q.shape[2] ** -0.5 if scale is None else scale
    indices = (query_starts, key_starts, key_lengths)
    return _cached_attention(q, keys, values, *indices, max_queries, causal, window, scale, softcap)


def _run(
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
    check_floats("q", q, "tokens, heads, head size")
    check_floats("keys", keys, "slots, key heads, head size")
    for name, cache in (("keys", keys), ("values", values)):
        check_tensor(name, cache, (*keys.shape[:2], q.shape[2]), q.dtype, q.device)
    sequences = key_starts.numel()
    check_tensor("query_starts", query_starts, [sequences + 1], torch.int32, q.device)
    check_tensor("key_starts", key_starts, [sequences], torch.int32, q.device)
    check_tensor("key_lengths", key_lengths, [sequences], torch.int32, q.device)
    if q.shape[1] % keys.shape[1]:
        raise InputError(f"{keys.shape[1]} key heads don't divide {q.shape[1]} query heads.")
    if sequences * max_queries < len(q):
        raise InputError(
            f"{sequences} sequences of up to {max_queries} queries can't make {len(q)}. Raise max_queries."
        )
    if not (window >= 0 and 0 < scale < math.inf and 0 <= softcap < math.inf):
        raise InputError(f"The window and softcap can't be negative, nor the scale 0: {window}, {softcap}, {scale}.")
    if len(q) == 0 or len(keys) == 0:
        return q.new_zeros(q.shape)
    caches = (cache if cache.stride(2) == 1 else cache.contiguous() for cache in (keys, values))
    indices = (index.contiguous() for index in (query_starts, key_starts, key_lengths))
    settings = (min(max_queries, len(q)), causal, min(window, len(keys) + len(q)), scale, softcap)
    return run_kernel(reference.cached_attention, q.contiguous(), *caches, *indices, *settings)


_cached_attention = register(
    "cached_attention",
    "(Tensor q, Tensor keys, Tensor values, Tensor query_starts, Tensor key_starts, Tensor key_lengths, "
    "SymInt max_queries, bool causal, int window, float scale, float softcap) -> Tensor",
    _run,
    lambda q, *_: q.new_empty(q.shape),
)
