"""Gated activations on the CPU."""

from torch import Tensor

from awq.ops.activation.reference import KINDS
from awq.ops.cpu_structs import CpuActivation
from awq.ops.cpu_support import dtype_number, launcher

_launch = launcher(CpuActivation)


def gated_activation(gate_up: Tensor, kind: str) -> Tensor:
    tokens, width = gate_up.shape
    y = gate_up.new_empty(tokens, width // 2)
    _launch(
        gate_up=gate_up,
        y=y,
        tokens=tokens,
        features=width // 2,
        kind=KINDS.index(kind),
        dtype=dtype_number(gate_up.dtype),
    )
    return y
