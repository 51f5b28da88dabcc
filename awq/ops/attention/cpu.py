"""Attention on the CPU."""

from typing import Any

from torch import Tensor

from awq.ops.cpu_support import dtype_number, heads, launcher

_launch = launcher("cached_attention")
_NO_GRIDS = (0,) * 5


def cached_attention(q: Tensor, keys: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return attend(q, keys, None, values, None, _NO_GRIDS, *rest)


def attend(
    q: Tensor,
    keys: Tensor,
    key_grids: Tensor | None,
    values: Tensor,
    value_grids: Tensor | None,
    grids: tuple[int, ...],
    query_starts: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    max_queries: int,
    causal: bool,
    window: int,
    scale: float,
    softcap: float,
) -> Tensor:
    """On a plain cache or a quantized one. `grids` is the struct Grids."""
    y = q.new_empty(q.shape)
    tensors = (q, keys, key_grids, values, value_grids, query_starts, key_starts, key_lengths, y)
    sizes = (len(q), *heads(q, keys, values), *grids, len(key_starts), max_queries)
    _launch(tensors, *sizes, causal, window, dtype_number(q.dtype), scale, softcap)
    return y
