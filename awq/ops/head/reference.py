"""The output head in plain PyTorch."""

from torch import Tensor


def logits(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() @ weight.float().T
