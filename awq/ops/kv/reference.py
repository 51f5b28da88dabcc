"""The quantized cache in plain PyTorch."""

import torch
from torch import Tensor

from awq.ops.attention.reference import AttentionParams, cached_attention
from awq.ops.kv_cache import LayerCache

UNITS = 8  # of 16 bits, in the 16 bytes that a kernel reads at once


def hadamard(x: Tensor) -> Tensor:
    """The orthonormal Sylvester transform of the last axis, in blocks of the largest power of two that divides it."""
    block = x.shape[-1] & -x.shape[-1]
    for level in range(block.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return x * block**-0.5


def pack(codes: Tensor, bits: int) -> Tensor:
    """Packs integer codes [..., D] into uint8 [..., D * bits / 8]."""
    shifts = torch.arange(0, 16, bits, device=codes.device)
    units = (codes.long().unflatten(-1, (-1, len(shifts), UNITS)) << shifts[:, None]).sum(-2)
    return torch.stack([units & 0xFF, units >> 8], dim=-1).flatten(-3).to(torch.uint8)


def unpack(packed: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 16, bits, dtype=torch.int32, device=packed.device)
    low, high = packed.int().unflatten(-1, (-1, 1, UNITS, 2)).unbind(-1)
    return ((low | high << 8) >> shifts[:, None] & (1 << bits) - 1).flatten(-3)


def quantize(x: Tensor, bits: int, grid_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The packed codes and the grids of fp32 rows."""
    middle, last = 1 << bits - 1, (1 << bits) - 1
    least, most = x.aminmax(dim=-1, keepdim=True)
    scale = (most - least) / last
    grids = torch.cat([scale, least + middle * scale], dim=-1).to(grid_dtype)
    scale, centre = grids.float().chunk(2, dim=-1)
    codes = ((x - centre) / scale).where(scale > 0, 0).nan_to_num().round() + middle
    return pack(codes.clamp(0, last), bits), grids


def dequantize(codes: Tensor, grids: Tensor, bits: int) -> Tensor:
    scale, centre = grids.float().chunk(2, dim=-1)
    return (unpack(codes, bits) - (1 << bits - 1)) * scale + centre


def quantize_and_cache(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, key_offsets: Tensor, key_scales: Tensor, cache: LayerCache
) -> Tensor:
    written, bits = (slots >= 0) & (slots < len(cache.keys)), cache.code_bits(q.shape[2])
    keys = hadamard((k.float() - key_offsets) / key_scales)
    for rows, (codes, grids) in zip((keys, v.float()), _halves(cache), strict=True):
        codes[slots[written]], grids[slots[written]] = quantize(rows[written], bits, grids.dtype)
    return hadamard(q.float() * key_scales.repeat_interleave(q.shape[1] // k.shape[1], 0)).to(q.dtype)


def quantized_attention(q: Tensor, cache: LayerCache, params: AttentionParams) -> Tensor:
    keys, values = (dequantize(codes, grids, cache.code_bits(q.shape[2])) for codes, grids in _halves(cache))
    return cached_attention(q, LayerCache(keys, values), params)


def _halves(cache: LayerCache) -> list[tuple[Tensor, Tensor]]:
    """The codes and grids of the keys, and those of the values."""
    assert cache.key_grids is not None and cache.value_grids is not None
    return [(cache.keys, cache.key_grids), (cache.values, cache.value_grids)]
