"""RMSNorm on a GPU."""

import torch
from torch import Tensor

from awq.errors import KernelError
from awq.ops.cuda_structs import CudaNorm
from awq.ops.cuda_support import VECTOR_BYTES, aligned, launcher


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if residual is not None and residual.data_ptr() % VECTOR_BYTES:
        raise KernelError(f"The CUDA rms_norm takes a residual that is aligned to {VECTOR_BYTES} bytes. Clone it.")
    tokens, features = x.shape
    y = x.new_empty(tokens, features)
    launcher("rms_norm", CudaNorm, x.device, x.dtype)(
        x=aligned(x),
        residual=residual,
        weight=aligned(weight),
        y=y,
        tokens=tokens,
        features=features,
        eps=eps,
        bfloat16=x.dtype is torch.bfloat16,
    )
    return y
