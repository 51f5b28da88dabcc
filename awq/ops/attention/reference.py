"""Attention in plain PyTorch, one sequence at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from awq.ops.kv_cache import PAGE_SLOTS, LayerCache, slots_of

QUERIES_AT_ONCE = 512  # bounds the memory of the scores


class AttentionParams(NamedTuple):
    """Which keys each query sees, and how it scores them. `awq.ops.attention.cached_attention` describes the fields."""

    query_starts: Tensor
    key_starts: Tensor
    key_lengths: Tensor
    max_queries: int
    causal: bool
    window: int
    scale: float
    softcap: float
    pages: Tensor | None = None
    sinks: Tensor | None = None

    @property
    def page_count(self) -> int:
        return 0 if self.pages is None else len(self.pages)


def cached_attention(q: Tensor, cache: LayerCache, params: AttentionParams) -> Tensor:
    keys, values, window, softcap = cache.keys, cache.values, params.window, params.softcap
    out = torch.zeros_like(q, memory_format=torch.contiguous_format)
    bounds = params.query_starts.clamp(0, len(q)).tolist()
    for start, end, first_key, length in zip(
        bounds, bounds[1:], params.key_starts.tolist(), params.key_lengths.tolist(), strict=False
    ):
        slots = _slots(params.pages, len(keys), max(first_key, 0), max(length, 0))
        k, v = keys[slots].float(), values[slots].float()
        key_positions = torch.arange(len(k), device=q.device)
        for first in range(start, end, QUERIES_AT_ONCE):
            rows = slice(first, min(first + QUERIES_AT_ONCE, end))
            behind = (torch.arange(rows.start, rows.stop, device=q.device) + len(k) - end)[:, None] - key_positions
            visible = ((behind >= 0) | (not params.causal)) & ((behind.abs() < window) | (window == 0))
            scores = torch.einsum("qhgd,khd->hgqk", q[rows].float().unflatten(1, (k.shape[1], -1)), k) * params.scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            scores = scores.masked_fill(~visible, -torch.inf)
            if params.sinks is not None:
                sinks = params.sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
                scores = torch.cat([scores, sinks], dim=-1)
            weights = scores.softmax(-1)[..., : len(k)].masked_fill(~visible, 0)
            out[rows] = torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)
    return out


def _slots(pages: Tensor | None, cache_slots: int, first: int, count: int) -> Tensor | slice:
    if pages is None:
        return slice(first, first + count)
    return slots_of(pages.clamp(0, cache_slots // PAGE_SLOTS - 1), first - first % PAGE_SLOTS, count)
