"""One layer's KV cache as the ops hand it to their kernels, and its place in the kernels' structs."""

from typing import NamedTuple

import torch
from torch import Tensor

from awq.ops.cpu_structs import CpuGrids, CpuHeads, CpuStrides
from awq.ops.cuda_structs import CudaCache

PAGE_SLOTS = 64  # awq_common/pages.h draws a paged cache
UNIT_BYTES = 2  # the CUDA kernels count strides in 16-bit units

_NO_CPU_GRIDS = CpuGrids(0, CpuStrides(0, 0), CpuStrides(0, 0))
_NO_CUDA_CACHE = CudaCache(None, 0, 0)


class LayerCache(NamedTuple):
    """Views with any strides but the last. A quantized cache has grids, and `awq.ops.kv` describes its layout."""

    keys: Tensor  # floats [slots, key heads, D], or uint8 codes [slots, key heads, D * bits / 8]
    values: Tensor
    key_grids: Tensor | None = None  # [slots, key heads, 2]
    value_grids: Tensor | None = None

    def code_bits(self, head_size: int) -> int:
        """The width of a quantized cache's codes."""
        return 8 * self.keys.shape[2] // head_size


def slots_of(pages: Tensor, first: int, count: int) -> Tensor:
    """Where so many virtual slots lie, from `first` on, as far as the table goes."""
    end = min(first + max(count, 0), len(pages) * PAGE_SLOTS)
    virtual = torch.arange(min(first, end), end, device=pages.device)
    return pages[virtual // PAGE_SLOTS].long() * PAGE_SLOTS + virtual % PAGE_SLOTS


def cpu_heads(cache: LayerCache, query_heads: int, head_size: int) -> CpuHeads:
    slots, key_heads, _ = cache.keys.shape
    return CpuHeads(query_heads, key_heads, head_size, slots, _cpu_strides(cache.keys), _cpu_strides(cache.values))


def cpu_grids(cache: LayerCache, head_size: int) -> CpuGrids:
    if cache.key_grids is None or cache.value_grids is None:
        return _NO_CPU_GRIDS
    return CpuGrids(cache.code_bits(head_size), _cpu_strides(cache.key_grids), _cpu_strides(cache.value_grids))


def cuda_cache(tensor: Tensor | None) -> CudaCache:
    """One of a cache's four tensors, as the CUDA kernels take it."""
    if tensor is None:
        return _NO_CUDA_CACHE
    (slot, head, _), size = tensor.stride(), tensor.element_size()
    return CudaCache(tensor, slot * size // UNIT_BYTES, head * size // UNIT_BYTES)


def _cpu_strides(tensor: Tensor) -> CpuStrides:
    slot, head, _ = tensor.stride()
    return CpuStrides(slot, head)
