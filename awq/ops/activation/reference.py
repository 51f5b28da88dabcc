"""Gated activations in plain PyTorch."""

from torch import Tensor
from torch.nn import functional

KINDS = ("silu", "gelu_tanh")  # the kernels know them by their place here


def gated_activation(gate_up: Tensor, kind: str) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    gate = functional.silu(gate) if kind == "silu" else functional.gelu(gate, approximate="tanh")
    return (gate * up).to(gate_up.dtype)
