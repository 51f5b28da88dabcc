"""The shared expert's gate in plain PyTorch."""

from torch import Tensor


def add_shared_expert(x: Tensor, gate: Tensor, shared: Tensor, routed: Tensor) -> Tensor:
    return routed.addcmul(shared, (x @ gate.T).sigmoid_())
