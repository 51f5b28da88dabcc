"""The loop over the experts in use, for all that has no grouped kernel. It waits for the device."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def assignments(indices: Tensor, weights: Tensor, count: int) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Each expert in use with its n tokens, their weights for it [n, 1], and which of their choices name it [n, k].

    A token that names an expert twice comes once, with the sum of both weights. An index of no expert is skipped.
    """
    for expert in indices.unique().tolist():
        if 0 <= expert < count:
            names_it = indices == expert
            (tokens,) = names_it.any(dim=1).nonzero(as_tuple=True)
            chosen = names_it[tokens]
            yield expert, tokens, weights[tokens].where(chosen, 0).sum(dim=1, keepdim=True), chosen


def mix(
    x: Tensor, indices: Tensor, weights: Tensor, count: int, run: Callable[[int, Tensor], Tensor], dtype: torch.dtype
) -> Tensor:
    """The weighted sum, in `dtype`, of `run(expert, its rows of x)`."""
    y = torch.zeros_like(x, dtype=dtype)
    for expert, tokens, weight, _ in assignments(indices, weights, count):
        y.index_add_(0, tokens, (run(expert, x[tokens]) * weight).to(dtype))
    return y
