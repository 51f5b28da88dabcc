"""The W4A16 matmul in plain PyTorch: what every kernel is tested against."""

from torch import Tensor
from torch.nn import functional

from awq.formats.plain import QuantizedWeight


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias` in fp32, whatever the dtype of `x`."""
    return functional.linear(x.float(), weight.dequantize(), None if bias is None else bias.float())
