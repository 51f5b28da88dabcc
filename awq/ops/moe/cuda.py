"""A mixture of experts on a GPU."""

import torch
from torch import Tensor
from torch.nn import functional

from awq.ops.cuda_structs import CudaChoice, CudaExperts, CudaLogits
from awq.ops.cuda_support import aligned, launcher
from awq.ops.moe.activation import ACTIVATIONS
from awq.ops.moe.stack import Stack
from awq.ops.w4a16.cuda import tile_group

FEW_LOGITS = 4096  # up to here, our own matmul for the router is done sooner than cuBLAS's


def route(x: Tensor, router: Tensor, top_k: int, normalize: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    (tokens, features), experts, bfloat16 = x.shape, router.shape[0], x.dtype is torch.bfloat16
    if tokens * experts <= FEW_LOGITS:
        logits = x.new_empty(tokens, experts)
        launcher("router_logits", CudaLogits, x.device, x.dtype)(
            x=aligned(x),
            router=aligned(router),
            bias=bias,
            logits=logits,
            tokens=tokens,
            experts=experts,
            features=features,
            bfloat16=bfloat16,
        )
    else:
        with torch.autocast("cuda", enabled=False):
            logits = functional.linear(x, router, bias)
    indices, weights = (x.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    launcher("choose_experts", CudaChoice, x.device, x.dtype)(
        logits=logits,
        indices=indices,
        weights=weights,
        tokens=tokens,
        experts=experts,
        chosen=top_k,
        normalize=normalize,
        bfloat16=bfloat16,
    )
    return indices, weights


def quantized_experts(
    x: Tensor, indices: Tensor, weights: Tensor, stack: Stack, activation: str, rounds_inputs: bool = False
) -> Tensor:
    (tokens, top_k), (gate_up, down, gate_up_bias, down_bias) = indices.shape, stack
    hidden, intermediate = down.shape
    y, slots = x.new_empty(tokens, hidden), tokens * top_k
    launcher("quantized_experts", CudaExperts, x.device, x.dtype)(
        x=aligned(x),
        indices=indices,
        weights=weights,
        gate_up=gate_up.words,
        down=down.words,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        y=y,
        outer=x.new_empty(slots, hidden),
        inner=x.new_empty(slots, intermediate),
        order=indices.new_empty(5 * slots + 4),
        tokens=tokens,
        chosen=top_k,
        experts=down.words.shape[0],
        hidden=hidden,
        intermediate=intermediate,
        gate_up_bits=gate_up.spec.bits,
        gate_up_group=tile_group(gate_up.spec, gate_up.shape),
        down_bits=down.spec.bits,
        down_group=tile_group(down.spec, down.shape),
        activation=ACTIVATIONS.index(activation),
        bfloat16=x.dtype is torch.bfloat16,
    )
    return y
