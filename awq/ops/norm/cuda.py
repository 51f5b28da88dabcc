"""RMSNorm on a GPU."""

import torch
from torch import Tensor

from awq.errors import KernelError
from awq.ops.cuda_structs import CudaNorm
from awq.ops.cuda_support import VECTOR_BYTES, aligned, launcher


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if residual is not None and residual.data_ptr() % VECTOR_BYTES:
        raise KernelError(f"The CUDA rms_norm takes a residual that is aligned to {VECTOR_BYTES} bytes. Clone it.")
    return _launch(x, residual, residual, weight, eps)


def sum_and_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = torch.empty_like(x)
    return _launch(x, aligned(residual), total, weight, eps), total


def _launch(x: Tensor, residual: Tensor | None, total: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, features = x.shape
    y = x.new_empty(tokens, features)
    launcher("rms_norm", CudaNorm, x.device, x.dtype)(
        x=aligned(x),
        residual=residual,
        sum=total,
        weight=aligned(weight),
        y=y,
        tokens=tokens,
        features=features,
        eps=eps,
        wide_weight=weight.dtype is torch.float32,
        bfloat16=x.dtype is torch.bfloat16,
    )
    return y
