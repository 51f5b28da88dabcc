"""RMSNorm on the CPU."""

from torch import Tensor

from awq.ops.cpu_structs import CpuNorm
from awq.ops.cpu_support import dtype_number, launcher

_launch = launcher(CpuNorm)


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, features = x.shape
    y, dtype = x.new_empty(tokens, features), dtype_number(x.dtype)
    _launch(x=x, residual=residual, weight=weight, y=y, tokens=tokens, features=features, dtype=dtype, eps=eps)
    return y


def sum_and_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = residual.clone()
    return rms_norm(x, total, weight.float(), eps), total
