"""The shared expert's gate on the CPU."""

from torch import Tensor

from awq.ops.cpu_support import dtype_number, launcher

_launch = launcher("add_shared_expert")


def add_shared_expert(x: Tensor, gate: Tensor, shared: Tensor, routed: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    _launch((x, gate, shared, routed, y), *x.shape, dtype_number(x.dtype))
    return y
