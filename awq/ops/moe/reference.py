"""A mixture of experts in plain PyTorch: what the kernels are tested against."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from awq.ops import w4a16
from awq.ops.activation.reference import gated_activation

# Of `relative_error`. A kernel rounds after each of two matmuls, and the product of gate and up doubles the first.
TOLERANCE = {dtype: 2.5 * error for dtype, error in w4a16.reference.TOLERANCE.items()}

Matrices = Callable[[int], tuple[Tensor, Tensor]]  # an expert's [2I, H] with the gate's rows first, and its [H, I]


def route(x: Tensor, router: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    logits = functional.linear(x.float(), router.float()).to(x.dtype).float()
    indices = logits.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    weights = logits.softmax(dim=1).gather(1, indices)
    return indices.int().contiguous(), weights / weights.sum(dim=1, keepdim=True) if normalize else weights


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
    """Computes in fp32, and rounds once."""
    matrices = dequantizer(gate_up, down, x.shape[1], intermediate, gate_up_group, down_group, torch.float32)
    return mixture(x.float(), indices, weights, len(gate_up), matrices, activation).to(x.dtype)


def mixture(x: Tensor, indices: Tensor, weights: Tensor, count: int, matrices: Matrices, activation: str) -> Tensor:
    """The weighted sum in fp32, one expert at a time."""
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert, tokens, chosen in assignments(indices, count):
        gate_up, down = matrices(expert)
        outputs = gated_activation(x[tokens] @ gate_up.T, activation) @ down.T
        y[tokens] += outputs * weights[tokens].where(chosen, 0).sum(dim=1, keepdim=True)
    return y


def assignments(indices: Tensor, count: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert in use, its tokens (each once), and which of those tokens' choices name it, as [tokens, k]."""
    for expert in indices.unique().tolist():
        if 0 <= expert < count:
            chosen = indices == expert
            (tokens,) = chosen.any(dim=1).nonzero(as_tuple=True)
            yield expert, tokens, chosen[tokens]


def dequantizer(
    gate_up: Tensor,
    down: Tensor,
    hidden: int,
    intermediate: int,
    gate_up_group: int,
    down_group: int,
    dtype: torch.dtype,
) -> Matrices:
    def matrices(expert: int) -> tuple[Tensor, Tensor]:
        pairs = w4a16.unpack(gate_up[expert], 2 * intermediate, hidden, gate_up_group).dequantize(dtype)
        last = w4a16.unpack(down[expert], hidden, intermediate, down_group).dequantize(dtype)
        return torch.cat([pairs[0::2], pairs[1::2]]), last

    return matrices
