"""Gram matrices [P, K, K] of P problems with K inputs each. One can take gigabytes, so much here works in place."""

import torch
from torch import Tensor

from awq.formats.plain import apply_factors

RELATIVE_DAMPING = 1e-3  # of each channel's own energy; keeps fp32 factorizations sound beside huge outliers
TRANSFORMED_DAMPING = 1e-4  # the same after a transform, which has spread the outliers' rounding over all channels
BAND = 2048  # rows or columns moved at once


def energies(gram: Tensor) -> Tensor:
    """The diagonals [P, K], as a view."""
    return gram.diagonal(dim1=1, dim2=2)


def damp(gram: Tensor, share: Tensor) -> Tensor:
    """Add `share` [P] of the typical channel's energy to each, in place.

    The result is positive definite even if most channels, or all, are always zero.
    """
    energy = energies(gram)
    typical = energy.where(energy > 0, torch.nan).nanquantile(0.5, 1, interpolation="lower").nan_to_num(1)
    energy.mul_(1 + RELATIVE_DAMPING).add_((typical * share)[:, None])
    return gram


def mirror(gram: Tensor) -> Tensor:
    """Copy the lower triangles to the upper ones."""
    for start in range(0, gram.shape[1], BAND):
        band = slice(start, start + BAND)
        corner = gram[:, band, band]
        corner.copy_(corner.tril() + corner.tril(-1).mT)
        gram[:, :start, band] = gram[:, band, :start].mT.clone()
    return gram


def reorder(gram: Tensor, order: Tensor) -> Tensor:
    """Put the channels in `order` [P, K], in place."""
    for side in (gram, gram.mT):
        for band in side.split(BAND, 1):
            band.copy_(columns(band, order))
    return gram


def transform(gram: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """As if the inputs had passed these Kronecker factors, in place."""
    for side in (gram, gram.mT):
        transform_rows(side, left, right)
    energies(gram).mul_(1 + TRANSFORMED_DAMPING)
    return gram


def transform_rows(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Apply the factors to each row of `matrix` [P, N, K], in place."""
    for band in matrix.split(BAND, 1):
        band.copy_(apply_factors(band.contiguous(), left, right))
    return matrix


def columns(matrix: Tensor, order: Tensor) -> Tensor:
    """The columns of `matrix` [P, N, K] in `order` [P, K]."""
    return matrix.gather(2, order[:, None].expand_as(matrix))


def cholesky(gram: Tensor) -> Tensor:
    """The lower triangular root, in the place of `gram`."""
    for matrix in gram.mT:  # LAPACK takes column-major ones without a copy; CUDA's batched routine is for small ones
        torch.linalg.cholesky(matrix, out=matrix)
    return gram.mT


def factorize(gram: Tensor) -> tuple[Tensor, Tensor]:
    """`gram = feedback' diag(cost) feedback`, with `feedback` unit upper triangular and in the place of `gram`.

    Going from the last channel to the first, rounding k toward `w[k] + feedback[k, k + 1:] @ (w - q)[k + 1:]` then adds
    `cost[k]` times its squared miss to the output error. This is GPTQ's update, without inverting the matrix.
    """
    feedback = cholesky(gram).mT
    pivots = energies(feedback).clone()
    return feedback.div_(pivots[:, :, None]), pivots.square()
