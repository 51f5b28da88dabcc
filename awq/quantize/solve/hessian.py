"""The Hessians `Y'Y` [P, K, K] of the output error of P layers, each with inputs Y [tokens, K].

One can take gigabytes, so much here works in place. A channel's energy is its entry on the diagonal.
"""

import torch
from torch import Tensor

from awq.formats.plain import apply_factors
from awq.quantize.run.distributed import Workers
from awq.quantize.solve.precision import fast_fp32

RELATIVE_DAMPING = 1e-3  # of each channel's own energy; keeps fp32 factorizations sound beside huge outliers
TRANSFORMED_DAMPING = 1e-4  # the same after a transform, which has spread the outliers' rounding over all channels
PANELS = 8  # only the lower triangle is summed, in this many strips
BAND = 2048  # rows or columns moved at once


class Statistics:
    """Sums over calibration tokens for P problems, with inputs Y [tokens, K] and drifts D [tokens, M].

    A drift is how far the quantized stream has moved from the original, at a layer's input or after its output.
    """

    def __init__(self, problems: int, inputs: int, drifts: int, device: torch.device) -> None:
        self.hessian = torch.zeros(problems, inputs, inputs, dtype=torch.float32, device=device)  # Y'Y
        self.drift = self.hessian.new_zeros(problems, drifts, inputs)  # D'Y; M is 0 if nothing is to be refitted
        self.tokens = self.hessian.new_zeros(problems)

    def add(self, problem: int, inputs: Tensor, drift: Tensor | None, weights: Tensor | None) -> None:
        """Add tokens to one problem. Each counts by its weight [tokens]."""
        if weights is not None:
            roots = weights.sqrt()[:, None]
            inputs, drift = inputs * roots, None if drift is None else drift * roots
        width = inputs.shape[1]
        strip = max(128, -(-width // (PANELS * 64)) * 64)
        with fast_fp32(inputs.device):
            for start in range(0, width, strip):
                end = start + strip
                self.hessian[problem, start:end, :end].addmm_(inputs[:, start:end].T, inputs[:, :end])
            if drift is not None:
                self.drift[problem].addmm_(drift.T, inputs)

    def total(self, workers: Workers) -> "Statistics":
        """The sums of all workers, with whole Hessians, in place."""
        workers.add_up(self.hessian, self.drift, self.tokens)
        mirror(self.hessian)
        return self

    def divide_inputs(self, scales: Tensor) -> None:
        """Change the sums as if the inputs had been divided by `scales` [P, K]."""
        divide(self.hessian, scales)
        self.drift.div_(scales[:, None])


def energies(hessian: Tensor) -> Tensor:
    """The diagonals [P, K], as a view."""
    return hessian.diagonal(dim1=1, dim2=2)


def damp(hessian: Tensor, share: Tensor) -> Tensor:
    """Add `share` [P] of the typical channel's energy to each, in place.

    The result is positive definite even if most channels, or all, are always zero.
    """
    energy = energies(hessian)
    typical = energy.where(energy > 0, torch.nan).nanquantile(0.5, 1, interpolation="lower").nan_to_num(1)
    energy.mul_(1 + RELATIVE_DAMPING).add_((typical * share)[:, None])
    return hessian


def mirror(hessian: Tensor) -> Tensor:
    """Copy the lower triangles to the upper ones."""
    for start in range(0, hessian.shape[1], BAND):
        band = slice(start, start + BAND)
        corner = hessian[:, band, band]
        corner.copy_(corner.tril() + corner.tril(-1).mT)
        hessian[:, :start, band] = hessian[:, band, :start].mT.clone()
    return hessian


def reorder(hessian: Tensor, order: Tensor) -> Tensor:
    """Put the channels in `order` [P, K], in place."""
    for side in (hessian, hessian.mT):
        for band in side.split(BAND, 1):
            band.copy_(columns(band, order))
    return hessian


def divide(hessian: Tensor, scales: Tensor) -> Tensor:
    """Change the Hessians in place, as if the inputs had been divided by `scales` [P, K]."""
    return hessian.div_(scales[:, None]).div_(scales[:, :, None])


def transform(hessian: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Change the Hessians in place, as if the inputs had passed these Kronecker factors."""
    for side in (hessian, hessian.mT):
        transform_rows(side, left, right)
    energies(hessian).mul_(1 + TRANSFORMED_DAMPING)
    return hessian


def transform_rows(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Apply the factors to each row of `matrix` [P, N, K], in place."""
    for band in matrix.split(BAND, 1):
        band.copy_(apply_factors(band.contiguous(), left, right))
    return matrix


def columns(matrix: Tensor, order: Tensor) -> Tensor:
    """The columns of `matrix` [P, N, K] in `order` [P, K]."""
    return matrix.gather(2, order[:, None].expand_as(matrix))


def cholesky(hessian: Tensor) -> Tensor:
    """The lower triangular root, in the place of `hessian`."""
    for matrix in hessian.mT:  # LAPACK takes column-major ones without a copy; CUDA's batched routine is for small ones
        torch.linalg.cholesky(matrix, out=matrix)
    return hessian.mT


def factorize(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """`hessian = feedback' diag(cost) feedback`, with `feedback` unit upper triangular and in the place of `hessian`.

    Going from the last channel to the first, rounding k toward `w[k] + feedback[k, k + 1:] @ (w - q)[k + 1:]` then adds
    `cost[k]` times its squared miss to the output error. This is GPTQ's update, without inverting the matrix.
    """
    feedback = cholesky(hessian).mT
    pivots = energies(feedback).clone()
    return feedback.div_(pivots[:, :, None]), pivots.square()
