"""What lies between an expert's two matmuls, in plain PyTorch, with its gradient."""

import torch
from torch import Tensor

from awq.ops.activation.reference import KINDS, gated_activation

CLAMPED, UNGATED = "clamped_swiglu", "relu2"
ACTIVATIONS = (*KINDS, CLAMPED, UNGATED)  # the kernels know them by their place here
CLAMPED_SLOPE, CLAMPED_LIMIT = 1.702, 7.0  # gpt-oss's, which the kernels have too


def activate(first: Tensor, kind: str) -> Tensor:
    """From [tokens, gate then up] to [tokens, I], or without a gate from [tokens, I]. It is computed in fp32."""
    if kind == UNGATED:
        return first.float().relu().square().to(first.dtype)
    if kind == CLAMPED:
        gate, up = _clamped(first.float())
        return (gate * torch.sigmoid(CLAMPED_SLOPE * gate) * (up + 1)).to(first.dtype)
    return gated_activation(first, kind)


def activation_gradient(grad: Tensor, first: Tensor, kind: str) -> Tensor:
    """The gradient for `first`, from that for `activate(first, kind)`. All are fp32."""
    if kind == UNGATED:
        return 2 * grad * first.relu()
    if kind == CLAMPED:
        gate, up = _clamped(first)
        gate_grad = torch.ops.aten.silu_backward(grad * (up + 1), CLAMPED_SLOPE * gate)
        up_grad = grad * gate * torch.sigmoid(CLAMPED_SLOPE * gate)
        return torch.cat([gate_grad, up_grad], dim=1) * (torch.cat([gate, up], dim=1) == first)
    gate, up = first.chunk(2, dim=1)
    if kind == "silu":
        gate_grad = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        gate_grad = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    return torch.cat([gate_grad, gated_activation(torch.cat([gate, grad], dim=1), kind)], dim=1)


def _clamped(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.chunk(2, dim=1)
    return gate.clamp(max=CLAMPED_LIMIT), up.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT)
