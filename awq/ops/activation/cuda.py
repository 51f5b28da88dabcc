import torch
from torch import Tensor

from awq.ops.activation.reference import KINDS
from awq.ops.cuda_support import aligned, launch


def gated_activation(gate_up: Tensor, kind: str) -> Tensor:
    y = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    launch("gated_activation", aligned(gate_up), y, *y.shape, KINDS.index(kind), y.dtype is torch.bfloat16)
    return y
