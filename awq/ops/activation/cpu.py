"""Gated activations on the CPU."""

from torch import Tensor

from awq.ops.activation.reference import KINDS
from awq.ops.cpu_support import dtype_number, launcher

_launch = launcher("gated_activation")


def gated_activation(gate_up: Tensor, kind: str) -> Tensor:
    tokens, width = gate_up.shape
    y = gate_up.new_empty(tokens, width // 2)
    _launch((gate_up, y), tokens, width // 2, KINDS.index(kind), dtype_number(gate_up.dtype))
    return y
