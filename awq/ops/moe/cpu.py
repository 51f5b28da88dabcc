"""A mixture of experts on the CPU."""

import torch
from torch import Tensor

from awq.ops.cpu_structs import CpuExperts, CpuRoute
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.moe.activation import ACTIVATIONS
from awq.ops.moe.stack import Stack

_launch_route = launcher(CpuRoute)
_launch_experts = launcher(CpuExperts)


def route(x: Tensor, router: Tensor, top_k: int, normalize: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, hidden = x.shape
    indices, weights = (x.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    _launch_route(
        x=x,
        router=router,
        bias=bias,
        indices=indices,
        weights=weights,
        tokens=tokens,
        hidden=hidden,
        experts=router.shape[0],
        top_k=top_k,
        normalize=normalize,
        dtype=dtype_number(x.dtype),
    )
    return indices, weights


def quantized_experts(
    x: Tensor, indices: Tensor, weights: Tensor, stack: Stack, activation: str, rounds_inputs: bool = False
) -> Tensor:
    (tokens, top_k), (gate_up, down, gate_up_bias, down_bias) = indices.shape, stack
    hidden, intermediate = down.shape
    y = x.new_empty(tokens, hidden)
    _launch_experts(
        x=x,
        indices=indices,
        weights=weights,
        gate_up=gate_up.words,
        down=down.words,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        y=y,
        tokens=tokens,
        hidden=hidden,
        experts=down.words.shape[0],
        top_k=top_k,
        intermediate=intermediate,
        gate_up_bits=gate_up.spec.bits,
        gate_up_group=gate_up.spec.group_size,
        down_bits=down.spec.bits,
        down_group=down.spec.group_size,
        activation=ACTIVATIONS.index(activation),
        dtype=dtype_number(x.dtype),
        rounds_inputs=rounds_inputs,
    )
    return y
