"""RMSNorm on the CPU."""

from torch import Tensor

from awq.ops.cpu_support import dtype_number, launcher

_launch = launcher("rms_norm")


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    shape = x.shape
    y = x.new_empty(shape)
    _launch((x, residual, weight, y), *shape, dtype_number(x.dtype), eps)
    return y
