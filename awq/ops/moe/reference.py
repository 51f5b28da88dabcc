"""A mixture of experts in plain PyTorch: what the kernels are tested against."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from awq.ops import w4a16
from awq.ops.moe.activation import activate
from awq.ops.moe.loop import mix
from awq.ops.moe.stack import Stack, dense_biases, dequantize

# Bounds on `relative_error`. A kernel rounds after both matmuls, and the product of gate and up doubles the first.
TOLERANCE = {dtype: 2.5 * error for dtype, error in w4a16.reference.TOLERANCE.items()}

Matrices = Callable[[int], tuple[Tensor, Tensor]]  # an expert's [2I, H] with the gate's rows first, and its [H, I]
Biases = Callable[[int], tuple[Tensor | None, Tensor | None]]  # for those


def route(x: Tensor, router: Tensor, top_k: int, normalize: bool, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    logits = functional.linear(x.float(), router.float(), None if bias is None else bias.float()).to(x.dtype).float()
    indices = logits.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    weights = logits.softmax(dim=1).gather(1, indices)
    return indices.int().contiguous(), weights / weights.sum(dim=1, keepdim=True) if normalize else weights


def quantized_experts(
    x: Tensor, indices: Tensor, weights: Tensor, stack: Stack, activation: str, rounds_inputs: bool = False
) -> Tensor:
    """The experts in fp32, rounded once."""
    matrices = functools.partial(dequantize, stack, dtype=torch.float32)
    biases = functools.partial(dense_biases, stack, dtype=torch.float32)
    return mixture(x.float(), indices, weights, len(stack.down.words), matrices, activation, biases).to(x.dtype)


def mixture(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    count: int,
    matrices: Matrices,
    activation: str,
    biases: Biases = lambda _: (None, None),
) -> Tensor:
    """The weighted sum in fp32, one expert at a time."""

    def run(expert: int, tokens: Tensor) -> Tensor:
        (gate_up, down), (gate_up_bias, down_bias) = matrices(expert), biases(expert)
        hidden = activate(functional.linear(tokens, gate_up, gate_up_bias), activation)
        return functional.linear(hidden, down, down_bias)

    return mix(x, indices, weights, count, run, torch.float32)
