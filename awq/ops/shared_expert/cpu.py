"""The shared expert's gate on the CPU."""

from torch import Tensor

from awq.ops.cpu_structs import CpuSharedExpert
from awq.ops.cpu_support import dtype_number, launcher

_launch = launcher(CpuSharedExpert)


def add_shared_expert(x: Tensor, gate: Tensor, shared: Tensor, routed: Tensor) -> Tensor:
    tokens, hidden = x.shape
    y = x.new_empty(tokens, hidden)
    _launch(
        x=x, gate=gate, shared=shared, routed=routed, y=y, tokens=tokens, hidden=hidden, dtype=dtype_number(x.dtype)
    )
    return y
