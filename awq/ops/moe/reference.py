"""A mixture of experts in plain PyTorch: what the kernels are tested against."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from awq.ops import w4a16
from awq.ops.activation.reference import gated_activation
from awq.ops.moe.loop import mix
from awq.ops.moe.stack import Stack, dequantize

# Bounds on `relative_error`. A kernel rounds after both matmuls, and the product of gate and up doubles the first.
TOLERANCE = {dtype: 2.5 * error for dtype, error in w4a16.reference.TOLERANCE.items()}

Matrices = Callable[[int], tuple[Tensor, Tensor]]  # an expert's [2I, H] with the gate's rows first, and its [H, I]


def route(x: Tensor, router: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    logits = functional.linear(x.float(), router.float()).to(x.dtype).float()
    indices = logits.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    weights = logits.softmax(dim=1).gather(1, indices)
    return indices.int().contiguous(), weights / weights.sum(dim=1, keepdim=True) if normalize else weights


def quantized_experts(x: Tensor, indices: Tensor, weights: Tensor, stack: Stack, activation: str) -> Tensor:
    """The experts in fp32, rounded once."""
    matrices = functools.partial(dequantize, stack, dtype=torch.float32)
    return mixture(x.float(), indices, weights, len(stack.down.words), matrices, activation).to(x.dtype)


def mixture(x: Tensor, indices: Tensor, weights: Tensor, count: int, matrices: Matrices, activation: str) -> Tensor:
    """The weighted sum in fp32, one expert at a time."""

    def run(expert: int, tokens: Tensor) -> Tensor:
        gate_up, down = matrices(expert)
        return gated_activation(tokens @ gate_up.T, activation) @ down.T

    return mix(x, indices, weights, count, run, torch.float32)
