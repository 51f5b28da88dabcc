"""The embedding in plain PyTorch."""

import torch
from torch import Tensor

from awq.ops import w4a16
from awq.ops.w4a16.weight import PackedWeight


def gather(rows: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    known = rows.clamp(0, weight.shape.outputs - 1)
    return w4a16.unpack(weight).dequantize(dtype)[known].masked_fill_((known != rows)[..., None], torch.nan)
