"""Seeded cases for the quantized cache, each checked against its reference in fp32."""

import torch
from support.matmuls import normal
from support.step_cases import assert_near, attention_case, ints, paged

from awq.ops import kv
from awq.ops.attention.reference import AttentionParams
from awq.ops.kv import reference
from awq.ops.kv_cache import LayerCache

UNWRITTEN = 85  # in every code and grid of a new cache


def new_cache(slots, key_heads, head_size, bits, dtype, device):
    """Keys are stored by head, as the engine's are, and values by slot."""
    kinds = [(head_size * bits // 8, torch.uint8), (2, kv.grid_dtype(dtype))]
    keys = [torch.full((key_heads, slots, n), UNWRITTEN, dtype=t, device=device).transpose(0, 1) for n, t in kinds]
    return [*keys, *(torch.full((slots, key_heads, n), UNWRITTEN, dtype=t, device=device) for n, t in kinds)]


def as_cache(key_codes, key_grids, value_codes, value_grids):
    return LayerCache(key_codes, value_codes, key_grids, value_grids)


def reference_attention(q, *rest):
    """The reference, on the op's arguments."""
    return reference.quantized_attention(q, as_cache(*rest[:4]), AttentionParams(*rest[4:]))


def append_case(tokens, group, key_heads, head_size, dtype, device):
    """q, k, v, slots, offsets and scales, for a cache of `tokens` slots. From six tokens on, three are not cached."""
    q, k, v = (
        normal(tokens, heads, head_size, dtype=dtype, device=device, seed=seed)
        for seed, heads in enumerate((group * key_heads, key_heads, key_heads))
    )
    slots = torch.randperm(tokens, generator=torch.Generator().manual_seed(0)).tolist()
    if tokens >= 6:
        slots[1:6:2] = [-1, tokens, 2**31 - 1]
    offsets, scales = (normal(key_heads, head_size, device=device, seed=seed) for seed in (3, 4))
    return [q, k, v, ints(slots, device), offsets, (scales / 2).exp()]


def check_append(case, bits):
    """A code may differ from the reference's, at a tie or on a grid one rounding away. The error may not."""
    q, k, v, slots, offsets, scales = case
    found, expected = (new_cache(*k.shape, bits, q.dtype, q.device) for _ in range(2))
    queries = reference.quantize_and_cache(q.float(), *case[1:], as_cache(*expected))
    assert_near(kv.quantize_and_cache(*case, *found), queries, q.dtype)

    cached = (slots >= 0) & (slots < len(k))
    written = torch.isin(torch.arange(len(k), device=q.device), slots)
    assert all((tensor[~written] == UNWRITTEN).all() for tensor in found)
    for half, rows in ((0, reference.hadamard((k.float() - offsets) / scales)[cached]), (2, v.float()[cached])):
        errors = [reference.dequantize(*c[half : half + 2], bits)[slots[cached]] - rows for c in (found, expected)]
        ours, theirs = (error.double().square().mean(-1).sqrt() for error in errors)
        step = (rows.amax(-1) - rows.amin(-1)) / (2**bits - 1)
        rounding = torch.finfo(found[1].dtype).eps * rows.abs().amax(-1) + 2 ** (bits - 25)  # fp16's least step
        assert (ours <= step / 2 + rounding).all()
        assert ours.sum() <= 1.05 * theirs.sum() + 1e-6 * rows.abs().amax(-1).sum()
    return found


def quantized_case(lengths, heads, key_heads, head_size, bits, dtype, device, change=lambda rows: rows):
    """`attention_case`, with its keys and values changed and quantized. The grids between the sequences are NaN."""
    q, keys, values, *indices = attention_case(lengths, heads, key_heads, head_size, dtype, device)
    cache = new_cache(*keys.shape, bits, dtype, device)
    halves = (reference.quantize(change(rows.float()), bits, kv.grid_dtype(dtype)) for rows in (keys, values))
    for target, source in zip(cache, (tensor for half in halves for tensor in half), strict=True):
        target.copy_(source)
    return q, *cache, *indices


def check_attention(case, causal=True, window=0, softcap=0.0, pages=None):
    """Unless it is given `pages`, the case is checked both as it is and in pages."""
    q, *rest = case
    settings = (causal, window, 0.9 * q.shape[2] ** -0.5, softcap)
    out, expected = (
        kv.quantized_attention(*case, *settings, pages),
        reference_attention(q.float(), *rest, *settings, pages),
    )
    assert_near(out, expected, q.dtype)
    if pages is None and all(0 <= length <= len(case[1]) for length in case[-2].tolist()):  # no index is wild
        in_pages, pages = paged(case)
        assert_near(kv.quantized_attention(*in_pages, *settings, pages), expected, q.dtype)
    return out
