"""Moving columns in plain PyTorch."""

import torch
from torch import Tensor


def reorder_columns(x: Tensor, order: Tensor) -> Tensor:
    return x.index_select(1, order)


def join_columns(*parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=1)
