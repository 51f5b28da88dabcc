"""The quantized cache in plain PyTorch."""

import torch
from torch import Tensor

from awq.ops.attention.reference import cached_attention

UNITS = 8  # of 16 bits, in the 16 bytes that a kernel reads at once


def hadamard(x: Tensor) -> Tensor:
    """The orthonormal Sylvester transform of the last axis, in blocks of the largest power of two that divides it."""
    block = x.shape[-1] & -x.shape[-1]
    for level in range(block.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    return x * block**-0.5


def pack(codes: Tensor, bits: int) -> Tensor:
    """From integers [..., D] to uint8 [..., D * bits / 8]."""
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
    step = (most - least) / last
    grids = torch.cat([step, least + middle * step], dim=-1).to(grid_dtype)
    step, centre = grids.float().chunk(2, dim=-1)
    codes = ((x - centre) / step).where(step > 0, 0).nan_to_num().round() + middle
    return pack(codes.clamp(0, last), bits), grids


def dequantize(codes: Tensor, grids: Tensor, bits: int) -> Tensor:
    step, centre = grids.float().chunk(2, dim=-1)
    return (unpack(codes, bits) - (1 << bits - 1)) * step + centre


def bits_of(codes: Tensor, head_size: int) -> int:
    return 8 * codes.shape[2] // head_size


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
    written = (slots >= 0) & (slots < len(key_codes))
    keys = hadamard((k.float() - key_offsets) / key_scales)
    for rows, codes, grids in ((keys, key_codes, key_grids), (v.float(), value_codes, value_grids)):
        codes[slots[written]], grids[slots[written]] = quantize(rows[written], bits_of(codes, q.shape[2]), grids.dtype)
    return hadamard(q.float() * key_scales.repeat_interleave(q.shape[1] // k.shape[1], 0)).to(q.dtype)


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
    causal: bool,
    window: int,
    scale: float,
    softcap: float,
) -> Tensor:
    bits = bits_of(key_codes, q.shape[2])
    keys, values = dequantize(key_codes, key_grids, bits), dequantize(value_codes, value_grids, bits)
    indices = (query_starts, key_starts, key_lengths)
    return cached_attention(q, keys, values, *indices, max_queries, causal, window, scale, softcap)
