"""Attention over packed sequences of different lengths, with no padding and no matrix of scores in memory."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.ops.attention import cudnn, reference
from awq.ops.attention.reference import AttentionParams
from awq.ops.dispatch import Function, check_floats, check_tensor, register, run_kernel
from awq.ops.kv_cache import PAGE_SLOTS, LayerCache


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    query_lengths: Sequence[int],
    key_lengths: Sequence[int] | None = None,
    *,
    causal: bool = True,
    window: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """`cached_attention` for sequences that lie end to end, and whose lengths the host knows."""
    query_lengths = tuple(map(int, query_lengths))
    key_lengths = query_lengths if key_lengths is None else tuple(map(int, key_lengths))
    _check_heads(q, keys, values)
    _check_settings(window, 1.0 if scale is None else scale, softcap)
    for name, lengths, tensor in (("query", query_lengths, q), ("key", key_lengths, keys)):
        if len(lengths) != len(query_lengths) or min(lengths, default=0) < 0 or sum(lengths) != len(tensor):
            raise InputError(f"`{name}_lengths` must be {len(query_lengths)} lengths that add up to {len(tensor)}.")
    plain = len({*query_lengths, *key_lengths}) == 1 and not window and not softcap and sinks is None
    if plain and (out := cudnn.attend(q, keys, values, len(query_lengths), causal, scale)) is not None:
        return out
    indices = _indices(query_lengths, key_lengths, q.device)
    longest = max(query_lengths, default=0)
    return cached_attention(q, keys, values, *indices, longest, causal, window, scale, softcap, sinks=sinks)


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
    pages: Tensor | None = None,
    sinks: Tensor | None = None,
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
    pages         int32 [P], for a cache in pages of 64 slots. `key_starts` are then multiples of 64, and slot s of
                  them lies at pages[s // 64] * 64 + s % 64
    sinks         fp32 [heads]: one more score in each of a head's softmaxes, neither scaled nor capped, with no value

    The index tensors are read on the device, and clamped to the tensors. A query that sees no key gives zeros.
    """
    check_floats("q", q, "tokens, heads, head size")
    scale = q.shape[2] ** -0.5 if scale is None else scale
    indices = (query_starts, key_starts, key_lengths)
    return _cached_attention(q, keys, values, *indices, max_queries, causal, window, scale, softcap, pages, sinks)


def _indices(
    query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    query_starts, key_starts = ([0, *itertools.accumulate(lengths)] for lengths in (query_lengths, key_lengths))
    joined = torch.tensor([*query_starts, *key_starts[:-1], *key_lengths], dtype=torch.int32, device=device)
    sequences = len(key_lengths)
    return joined[: sequences + 1], joined[sequences + 1 : 2 * sequences + 1], joined[2 * sequences + 1 :]


def _check_heads(q: Tensor, keys: Tensor, values: Tensor) -> None:
    check_floats("q", q, "tokens, heads, head size")
    check_floats("keys", keys, "slots, key heads, head size")
    for name, cache in (("keys", keys), ("values", values)):
        check_tensor(name, cache, (*keys.shape[:2], q.shape[2]), q.dtype, q.device)
    if q.shape[1] % keys.shape[1]:
        raise InputError(f"{keys.shape[1]} key heads don't divide {q.shape[1]} query heads.")


def _check_settings(window: int, scale: float, softcap: float) -> None:
    if not (window >= 0 and 0 < scale < math.inf and 0 <= softcap < math.inf):
        raise InputError(f"The window and softcap can't be negative, nor the scale 0: {window}, {softcap}, {scale}.")


def run_on_sequences(function: Function, q: Tensor, cache: LayerCache, params: AttentionParams) -> Tensor:
    """Checks the params, and runs the reference `function`'s kernel. The caller has checked q and the cache."""
    query_starts, key_starts, key_lengths, max_queries, causal, window, scale, softcap, pages, sinks = params
    _check_settings(window, scale, softcap)
    tokens, slots, sequences, device = q.shape[0], cache.keys.shape[0], key_starts.numel(), q.device
    check_tensor("query_starts", query_starts, [sequences + 1], torch.int32, device)
    check_tensor("key_starts", key_starts, [sequences], torch.int32, device)
    check_tensor("key_lengths", key_lengths, [sequences], torch.int32, device)
    if sequences * max_queries < tokens:
        raise InputError(
            f"{sequences} sequences of up to {max_queries} queries can't make {tokens}. Raise max_queries."
        )
    if pages is not None:
        check_tensor("pages", pages, [pages.numel()], torch.int32, device)
        if slots % PAGE_SLOTS:
            raise InputError(f"A paged cache has a multiple of {PAGE_SLOTS} slots, not {slots}.")
        pages, slots = pages.contiguous(), slots and pages.numel() * PAGE_SLOTS
    if sinks is not None:
        check_tensor("sinks", sinks, q.shape[1:2], torch.float32, device)
        sinks = sinks.contiguous()
    if tokens == 0 or slots == 0:
        return q.new_zeros(q.shape)
    indices = query_starts.contiguous(), key_starts.contiguous(), key_lengths.contiguous()
    params = AttentionParams(
        *indices, min(max_queries, tokens), causal, min(window, slots + tokens), scale, softcap, pages, sinks
    )
    return run_kernel(function, q.contiguous(), cache, params)


def _run(q: Tensor, keys: Tensor, values: Tensor, *params: Any) -> Tensor:
    _check_heads(q, keys, values)
    cache = LayerCache(*[half if half.stride(2) == 1 else half.contiguous() for half in (keys, values)])
    return run_on_sequences(reference.cached_attention, q, cache, AttentionParams(*params))


_cached_attention = register(
    "cached_attention",
    "(Tensor q, Tensor keys, Tensor values, Tensor query_starts, Tensor key_starts, Tensor key_lengths, "
    "SymInt max_queries, bool causal, int window, float scale, float softcap, Tensor? pages, Tensor? sinks) -> Tensor",
    _run,
    lambda q, *_: q.new_empty(q.shape),
)
