import torch
from torch import Tensor

from awq.errors import KernelError
from awq.ops.cuda_support import VECTOR_BYTES, aligned, launch


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if residual is not None and residual.data_ptr() % VECTOR_BYTES:
        raise KernelError(f"The CUDA rms_norm takes a residual that is aligned to {VECTOR_BYTES} bytes. Clone it.")
    y = x.new_empty(x.shape)
    launch("rms_norm", aligned(x), residual, aligned(weight), y, *x.shape, eps, x.dtype is torch.bfloat16)
    return y
