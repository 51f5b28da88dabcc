"""The quantized cache on the CPU."""

from typing import Any

from torch import Tensor

from awq.ops.attention.cpu import attend
from awq.ops.cpu_support import dtype_number, heads, launcher
from awq.ops.kv.reference import bits_of

_launch = launcher("quantize_and_cache")


def quantize_and_cache(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, key_offsets: Tensor, key_scales: Tensor, *cache: Tensor
) -> Tensor:
    y = q.new_empty(q.shape)
    tensors = (q, k, v, slots, key_offsets, key_scales, *cache, y)
    _launch(tensors, len(q), *heads(q, cache[0], cache[2]), *_grids(q, *cache), dtype_number(q.dtype))
    return y


def quantized_attention(
    q: Tensor, key_codes: Tensor, key_grids: Tensor, value_codes: Tensor, value_grids: Tensor, *rest: Any
) -> Tensor:
    cache = (key_codes, key_grids, value_codes, value_grids)
    return attend(q, *cache, _grids(q, *cache), *rest)


def _grids(
    q: Tensor, key_codes: Tensor, key_grids: Tensor, value_codes: Tensor, value_grids: Tensor
) -> tuple[int, ...]:
    """The struct Grids."""
    return bits_of(key_codes, q.shape[2]), *key_grids.stride()[:2], *value_grids.stride()[:2]
