"""The gradient of quantized experts for their tokens and routing weights. It dequantizes one expert at a time."""

import torch
from torch import Tensor

from awq.ops.activation.reference import gated_activation
from awq.ops.moe.loop import assignments
from awq.ops.moe.stack import Stack, dequantize


def gradients(
    grad: Tensor, x: Tensor, indices: Tensor, weights: Tensor, stack: Stack, activation: str
) -> tuple[Tensor, Tensor]:
    x_grad, weights_grad = x.new_zeros(x.shape, dtype=torch.float32), weights.new_zeros(weights.shape)
    for expert, tokens, weight, chosen in assignments(indices, weights, len(stack.down.words)):
        first, second = dequantize(stack, expert, x.dtype)
        both, hidden_grad = (x[tokens] @ first.T).float(), (grad[tokens] @ second).float()
        weight_grad = (hidden_grad * gated_activation(both, activation)).sum(dim=1, keepdim=True)
        weights_grad[tokens] += weight_grad.where(chosen, 0)
        hidden_grad *= weight
        x_grad[tokens] += _through_activation(hidden_grad, both, activation).to(x.dtype) @ first
    return x_grad.to(x.dtype), weights_grad


def _through_activation(grad: Tensor, gate_up: Tensor, kind: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    if kind == "silu":
        gate_grad = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        gate_grad = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    return torch.cat([gate_grad, gated_activation(torch.cat([gate, grad], dim=1), kind)], dim=1)
