"""Seeded cases for the ops between the matmuls, each checked against its reference in fp32."""

import itertools

import torch
from support.matmuls import normal

from awq.ops import activation, attention, norm, rotary
from awq.ops.attention.reference import AttentionParams
from awq.ops.kv_cache import PAGE_SLOTS, LayerCache, slots_of
from awq.ops.w4a16.reference import TOLERANCE, relative_error


def assert_near(found, expected, dtype):
    """Row by row, so that one wrong token or head can't hide among many."""
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    assert relative_error(found, expected) <= TOLERANCE[dtype]
    assert ((found - expected).norm(dim=-1) <= 3 * TOLERANCE[dtype] * expected.norm(dim=-1) + 1e-6).all()


def ints(numbers, device):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def check_norm(tokens, features, dtype, device):
    x, residual = (normal(tokens, features, dtype=dtype, device=device, seed=seed) * 30 for seed in (0, 1))
    weight, total = normal(features, device=device, seed=2), x + residual
    assert_near(norm.rms_norm(x, weight, 0.5), norm.reference.rms_norm(x.float(), None, weight, 0.5), dtype)
    y, kept = norm.sum_and_rms_norm(x, residual, weight.to(dtype), 1e-6)
    assert torch.equal(kept, total)
    assert_near(y, norm.reference.rms_norm(total.float(), None, weight.to(dtype), 1e-6), dtype)
    y = norm.add_rms_norm(x, residual, weight, 1e-6)
    assert torch.equal(residual, total)
    assert_near(y, norm.reference.rms_norm(total.float(), None, weight, 1e-6), dtype)


def check_activation(tokens, features, kind, dtype, device):
    x = normal(tokens, 2 * features, dtype=dtype, device=device) * 3
    x[0, :2] = torch.tensor([-300.0, 300.0])
    assert_near(activation.gated_activation(x, kind), activation.reference.gated_activation(x.float(), kind), dtype)


def check_rotary(head_size, rotated, interleaved, normed, dtype, device):
    heads, key_heads = 5, 1 + head_size % 3
    positions, slots = ints([0, 7, 3, 9, -1, 2, 4], device), ints([5, 0, 11, 1, 2, 12, -1], device)
    qkv = normal(len(slots), (heads + 2 * key_heads) * head_size, dtype=dtype, device=device)
    angles = normal(9, rotated // 2, device=device, seed=1) * 3
    where = (positions, slots, torch.cat([angles.cos(), angles.sin()], dim=1))
    norms = [normal(head_size, device=device, seed=seed) if normed else None for seed in (2, 3)]
    keys = normal(key_heads, 12, head_size, dtype=dtype, device=device, seed=4).transpose(0, 1)
    values = normal(12, key_heads, head_size, dtype=dtype, device=device, seed=5)
    caches = [cache.float().clone() for cache in (keys, values)]
    expected = rotary.reference.rotate_and_cache(qkv.float(), *where, LayerCache(*caches), interleaved, *norms, 1e-3)
    assert_near(rotary.rotate_and_cache(qkv, *where, keys, values, interleaved, *norms, 1e-3), expected, dtype)
    assert_near(keys, caches[0], dtype)
    assert torch.equal(values.float(), caches[1])


def attention_case(lengths, heads, key_heads, head_size, dtype, device):
    """`lengths` pairs queries with keys. The cache holds NaN between the sequences, which lie in reverse order."""
    queries, key_lengths = zip(*lengths, strict=True)
    ends = list(itertools.accumulate(length + 3 for length in reversed(key_lengths)))[::-1]
    key_starts = [end - length - 1 for end, length in zip(ends, key_lengths, strict=True)]
    cache = torch.full((2, key_heads, ends[0], head_size), torch.nan, dtype=dtype, device=device).transpose(1, 2)
    for seed, (start, length) in enumerate(zip(key_starts, key_lengths, strict=True), 1):
        cache[:, start : start + length] = normal(2, length, key_heads, head_size, device=device, seed=seed)
    q = normal(sum(queries), heads, head_size, dtype=dtype, device=device) * 2
    indices = [ints(numbers, device) for numbers in ([0, *itertools.accumulate(queries)], key_starts, key_lengths)]
    return q, *cache, *indices, max(queries)


def reference_attention(q, keys, values, *params):
    """The reference, on the op's arguments."""
    return attention.reference.cached_attention(q, LayerCache(keys, values), AttentionParams(*params))


def check_attention(case, causal=True, window=0, softcap=0.0, pages=None):
    """Unless it is given `pages`, the case is checked both as it is and in pages."""
    q, *rest = case
    settings = (causal, window, 0.9 * q.shape[2] ** -0.5, softcap)
    out, expected = (
        attention.cached_attention(*case, *settings, pages),
        reference_attention(q.float(), *rest, *settings, pages),
    )
    assert_near(out, expected, q.dtype)
    if pages is None and all(0 <= length <= len(case[1]) for length in case[-2].tolist()):  # no index is wild
        in_pages, pages = paged(case)
        assert_near(attention.cached_attention(*in_pages, *settings, pages), expected, q.dtype)
    return out


def paged(case):
    """An attention case with its sequences in shuffled pages, between which lies NaN. Returns it and its page table."""
    q, *caches, query_starts, key_starts, key_lengths, longest = case
    counts = [-(-length // PAGE_SLOTS) for length in key_lengths.tolist()]
    pages = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(0)).int().to(q.device)
    starts = [first * PAGE_SLOTS for first in itertools.accumulate(counts[:-1], initial=0)]
    moved = []
    for cache in caches:
        shape = (cache.shape[1], len(pages) * PAGE_SLOTS, cache.shape[2])
        moved.append(cache.new_full(shape, torch.nan if cache.is_floating_point() else 255).transpose(0, 1))
        for start, old, length in zip(starts, key_starts.tolist(), key_lengths.tolist(), strict=True):
            moved[-1][slots_of(pages, start, length)] = cache[old : old + length]
    return (q, *moved, query_starts, ints(starts, q.device), key_lengths, longest), pages
