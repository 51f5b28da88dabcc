"""Choosing a stage's transform without gradients: channel scales, a Hadamard rotation and a clip."""

from functools import cache

import torch
from torch import Tensor

from awq.formats.plain import FACTOR_DTYPE, Transform, apply_factors
from awq.ops import integer
from awq.ops.hadamard.matrices import rotation_factors
from awq.ops.kronecker.reference import highest_code
from awq.quant.spec import WeightSpec
from awq.quantize.solve.observer import outlier_weights
from awq.quantize.solve.rotate.error_model import INPUT_SHARES, Candidate, log_error, rounding_energy
from awq.quantize.solve.rotate.inputs import Inputs
from awq.quantize.solve.scales import TINY, normalized, pooled

SAFE_PEAK = 2.0**12  # no scale lifts an input past this, which leaves room in fp16 for other text
CLIPS = (1.0, 0.6, 21)  # the first, the last and how many
TRIAL_ROWS = 512  # tokens, and rows of the weight
MIN_GAIN_OF_SIGNS = 0.02  # of the squared error


@cache
def factor_sizes(inputs: int) -> tuple[int, int] | None:
    """The sizes of the transform for a layer with so many inputs; None if the kernels take none."""
    if (factors := rotation_factors(inputs)) is None:
        return None
    rows, columns = map(len, factors)
    return (rows, columns) if integer.has_kernel(rows, columns) else None


def stored_transform(candidate: Candidate, bits: int) -> Transform:
    return Transform(candidate.left.to(FACTOR_DTYPE), candidate.right.to(FACTOR_DTYPE), float(candidate.clip), bits)


def evenly_spaced(matrix: Tensor, rows: int) -> Tensor:
    return matrix[:: -(-len(matrix) // rows)]


class TransformProblem:
    """A stage's `weight` [N, K] and its inputs. `channels` [K] is its fold's, and None if it can't take scales."""

    def __init__(self, weight: Tensor, inputs: Inputs, channels: Tensor | None, spec: WeightSpec) -> None:
        assert spec.input_bits is not None
        self.weight, self.spec, self.bits = weight, spec, spec.input_bits
        self.channels = None if channels is None else channels.unique(return_inverse=True)[1]
        # Each token has a scale of its own, so a massive one is no harder to round, and must not set the scales.
        self.tokens = inputs.tokens * outlier_weights(inputs.tokens).sqrt()[:, None]
        self._peaks = inputs.peaks

    def hadamard(self) -> Candidate:
        """A Hadamard rotation, with random signs if they help: a plain one gathers all channels' mean into one.

        Elsewhere it stays plain, which a CPU computes with fewer products.
        """
        factors, generator = rotation_factors(self.weight.shape[1]), torch.Generator().manual_seed(0)
        assert factors is not None
        signs = [torch.randint(2, (len(factor),), generator=generator, device="cpu") * 2 - 1 for factor in factors]
        scales, tokens = self._balancing_scales(), evenly_spaced(self.tokens, TRIAL_ROWS)

        def clipped(left: Tensor, right: Tensor) -> Candidate:
            left, right, clips = left.to(tokens), right.to(tokens), torch.linspace(*CLIPS).to(tokens)
            rotated = apply_factors(tokens / scales, left, right)
            errors = [rounding_energy(rotated, clip, highest_code(self.bits)) for clip in clips]
            return Candidate(scales, left, right, clips[torch.stack(errors).argmin()])

        plain, signed = clipped(*factors), clipped(*map(torch.mul, factors, signs))
        weight = evenly_spaced(self.weight, TRIAL_ROWS)
        gain = log_error(plain, tokens, weight, self.spec) - log_error(signed, tokens, weight, self.spec)
        return signed if gain > MIN_GAIN_OF_SIGNS else plain

    def bounded(self, scales: Tensor) -> Tensor:
        if self.channels is None:
            return torch.ones_like(scales)
        lowest = pooled(self._peaks[None] / SAFE_PEAK, self.channels).clamp(max=1)
        return normalized(scales[None]).maximum(lowest)[0]

    def _balancing_scales(self) -> Tensor:
        """A rotation spreads every channel over all, so only the channels' energies count, and not their extremes.

        The inputs' rounding costs `|x / s|^2 |w s|^2`, which is least at `s^2 = |x| / |w|`. The weights' is least at
        `s = 1 / |w|`, as the GPTQ update all but ignores a channel's energy. These scales lie between.
        """
        energies = torch.stack([self.tokens.square().mean(0), self.weight.square().mean(0)])
        energies /= energies.mean(1, keepdim=True) + TINY
        inputs, weights = energies if self.channels is None else pooled(energies, self.channels)
        power = INPUT_SHARES[self.bits] / 4
        return self.bounded(inputs**power * weights ** (power - 0.5))
