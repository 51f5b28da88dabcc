"""Gated activations on a GPU."""

import torch
from torch import Tensor

from awq.ops.activation.reference import KINDS
from awq.ops.cuda_structs import CudaGate
from awq.ops.cuda_support import aligned, launcher


def gated_activation(gate_up: Tensor, kind: str) -> Tensor:
    (tokens, width), dtype = gate_up.shape, gate_up.dtype
    y = gate_up.new_empty(tokens, width // 2)
    launcher("gated_activation", CudaGate, gate_up.device, dtype)(
        gate_up=aligned(gate_up),
        y=y,
        tokens=tokens,
        features=width // 2,
        activation=KINDS.index(kind),
        bfloat16=dtype is torch.bfloat16,
    )
    return y
