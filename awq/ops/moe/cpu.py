"""A mixture of experts on the CPU."""

import torch
from torch import Tensor

from awq.ops.activation.reference import KINDS
from awq.ops.cpu_support import dtype_number, launcher

_launch_route = launcher("route")
_launch_experts = launcher("quantized_experts")


def route(x: Tensor, router: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    indices, weights = (x.new_empty(len(x), top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    _launch_route((x, router, indices, weights), *x.shape, len(router), top_k, normalize, dtype_number(x.dtype))
    return indices, weights


def quantized_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    intermediate: int,
    gate_up_group: int,
    down_group: int,
    activation: str,
) -> Tensor:
    y = x.new_empty(x.shape)
    sizes = (*x.shape, len(gate_up), indices.shape[1], intermediate, gate_up_group, down_group)
    _launch_experts((x, indices, weights, gate_up, down, y), *sizes, KINDS.index(activation), dtype_number(x.dtype))
    return y
