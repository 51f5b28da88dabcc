"""The gradient of quantized experts for their tokens and routing weights. It dequantizes one expert at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from awq.ops.moe.activation import activate, activation_gradient
from awq.ops.moe.loop import assignments
from awq.ops.moe.stack import Stack, dense_biases, dequantize


def gradients(
    grad: Tensor, x: Tensor, indices: Tensor, weights: Tensor, stack: Stack, activation: str
) -> tuple[Tensor, Tensor]:
    x_grad, weights_grad = x.new_zeros(x.shape, dtype=torch.float32), weights.new_zeros(weights.shape)
    for expert, tokens, weight, chosen in assignments(indices, weights, len(stack.down.words)):
        first, second = dequantize(stack, expert, x.dtype)
        first_bias, second_bias = dense_biases(stack, expert, x.dtype)
        both, hidden_grad = functional.linear(x[tokens], first, first_bias).float(), (grad[tokens] @ second).float()
        weight_grad = (hidden_grad * activate(both, activation)).sum(dim=1, keepdim=True)
        if second_bias is not None:
            weight_grad += (grad[tokens].float() * second_bias).sum(dim=1, keepdim=True)
        weights_grad[tokens] += weight_grad.where(chosen, 0)
        hidden_grad *= weight
        x_grad[tokens] += activation_gradient(hidden_grad, both, activation).to(x.dtype) @ first
    return x_grad.to(x.dtype), weights_grad
