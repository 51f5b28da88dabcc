"""The integer matmul in plain PyTorch."""

import torch
from torch import Tensor

from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
from awq.ops.kronecker import reference as kronecker


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, factors: Tensor, outputs: int, columns: int, clip: float, bits: int
) -> Tensor:
    weight = w4a16.unpack(packed, outputs, x.shape[1], x.shape[1])
    return multiply(kronecker.quantize(x, factors, columns, clip, bits), weight, bias).to(x.dtype)


def multiply(tokens: kronecker.Tokens, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """In fp32, from sums that are exact: fp64 holds them, and torch has no integer matmul for every device."""
    wide = torch.float32 if weight.q.is_mps else torch.float64  # Apple's GPUs have no fp64
    sums = tokens.codes.to(wide) @ (weight.q.to(wide) - weight.zeros).T
    y = sums.float() * tokens.steps[:, None] * weight.scales.float().T
    return y if bias is None else y + bias.float()
