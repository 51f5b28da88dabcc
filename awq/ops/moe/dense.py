"""Experts with floating-point weights, on torch's own matmuls."""

import torch
from torch import Tensor

from awq.ops.activation import gated_activation
from awq.ops.cuda_support import VECTOR_VALUES
from awq.ops.dispatch import warn_of_slow_path
from awq.ops.moe.reference import mixture

GROUPED_SINCE = {9: "2.8", 10: "2.9"}  # by a card's generation, the first torch whose grouped matmul is one kernel
MAX_GROUPS = 1023


def dense_experts(
    x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Tensor:
    if x.is_cuda and _has_grouped_matmul(gate_up, down):
        return grouped(x, indices, weights, gate_up, down, activation)
    if not x.is_cpu:
        warn_of_slow_path(
            "torch's grouped matmul takes contiguous bf16 experts with sizes that are multiples of 8, on Hopper "
            "(torch 2.8) or Blackwell (torch 2.9). Use those, or quantized experts."
        )
    return mixture(x, indices, weights, len(down), lambda index: (gate_up[index], down[index]), activation).to(x.dtype)


def grouped(x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
    """The experts on torch's grouped matmul, which never waits for the device."""
    count, top_k = len(down), indices.shape[1]
    known = (indices >= 0) & (indices < count)
    experts, order = indices.where(known, count).flatten().sort(stable=True)  # the unknown come last, in no group
    bounds = torch.arange(1, count + 1, dtype=experts.dtype, device=x.device)
    ends = torch.searchsorted(experts, bounds, out_int32=True)
    hidden = gated_activation(torch._grouped_mm(x[order // top_k], gate_up.mT, ends), activation)
    outputs = torch._grouped_mm(hidden, down.mT, ends)
    outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, indices.shape)
    return (outputs * weights[..., None]).masked_fill_(~known[..., None], 0).sum(dim=1).to(x.dtype)


def _has_grouped_matmul(gate_up: Tensor, down: Tensor) -> bool:
    since = GROUPED_SINCE.get(torch.cuda.get_device_capability(down.device)[0])
    if since is None or torch.__version__ < since or torch.version.hip:
        return False
    whole = all(
        stack.is_contiguous() and stack.shape[2] % VECTOR_VALUES == 0 and stack.storage_offset() % VECTOR_VALUES == 0
        for stack in (gate_up, down)
    )
    return whole and down.dtype is torch.bfloat16 and len(down) <= MAX_GROUPS
