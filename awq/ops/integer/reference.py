"""The integer matmul in plain PyTorch."""

import torch
from torch import Tensor

from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
from awq.ops.kronecker import reference as kronecker
from awq.ops.w4a16.weight import PackedWeight


def linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, factors: Tensor, columns: int, clip: float, bits: int
) -> Tensor:
    return multiply(kronecker.quantize(x, factors, columns, clip, bits), w4a16.unpack(weight), bias).to(x.dtype)


def multiply(tokens: kronecker.Tokens, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """The product in fp32, from exact sums: fp64 holds them, and torch has no integer matmul for every device."""
    wide = torch.float32 if weight.q.is_mps else torch.float64  # Apple's GPUs have no fp64
    sums = tokens.codes.to(wide) @ (weight.q.to(wide) - weight.zeros).T
    y = sums.float() * tokens.scales[:, None] * weight.scales.float().T
    return y if bias is None else y + bias.float()
