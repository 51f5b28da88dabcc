"""The W4A16 matmul in plain PyTorch: what every kernel is tested against."""

import torch
from torch import Tensor
from torch.nn import functional

from awq.formats.plain import QuantizedWeight

# Bounds on `relative_error`. Rounding the scale, the weight and the output to 16 bits costs about half of this.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 6e-3}


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias` in fp32, whatever the dtype of `x`."""
    return functional.linear(x.float(), weight.dequantize(), None if bias is None else bias.float())


def relative_error(result: Tensor, expected: Tensor) -> float:
    """The error's norm over the expected one. It is NaN if the result holds one, so compare with `<=`."""
    unit = expected.abs().max().clamp_min(torch.finfo(expected.dtype).tiny)  # squares of large values would overflow
    return (((result - expected) / unit).norm() / (expected / unit).norm().clamp_min(1)).item()
