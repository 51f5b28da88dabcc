"""The output error to expect from a transform, in a form that has gradients.

Rounding errors are close to white noise, so what they cost is their energy times that of what multiplies them. That
needs no product of tokens and weights, and is steadier than one would be.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from awq.formats.plain import apply_factors
from awq.ops.kronecker.reference import highest_code
from awq.quant.spec import WeightSpec

# The part of a layer's squared output error that comes from rounding its inputs, by their bits; roughly, as the result
# changes little with it. The rest comes from rounding its weights.
INPUT_SHARES = {8: 0.3, 4: 0.8}
WEIGHT_CLIP = 0.8  # about what the solver picks
SMALLEST = 1e-12  # scale or size, so that a row of zeros gives no NaN


class Candidate(NamedTuple):
    """A transform in fp32. The inputs are divided by the scales, pass the factors, and are rounded with the clip."""

    scales: Tensor  # [K]
    left: Tensor
    right: Tensor
    clip: Tensor  # []


def log_error(candidate: Candidate, tokens: Tensor, weight: Tensor, spec: WeightSpec) -> Tensor:
    """The logarithm of the squared error for `tokens` [T, K] and `weight` [N, K], but for a constant."""
    assert spec.input_bits is not None
    (scales, left, right, clip), bits = candidate, spec.input_bits
    tokens = apply_factors(tokens / scales, left, right)
    weight = apply_factors(weight * scales, *(torch.linalg.inv_ex(factor).inverse.T for factor in (left, right)))
    from_inputs = rounding_energy(tokens, clip, highest_code(bits)).log() + weight.square().mean().log()
    # After the GPTQ update, the weights' error meets the geometric mean of the Hessian's eigenvalues.
    volume = left.slogdet()[1] / len(left) + right.slogdet()[1] / len(right) - scales.log().mean()
    from_weights = rounding_energy(weight, WEIGHT_CLIP, spec.max_code // 2).log() + 2 * volume
    return torch.lerp(from_weights, from_inputs, INPUT_SHARES[bits])


def rounding_energy(rows: Tensor, clip: Tensor | float, top: int) -> Tensor:
    """The mean squared error of `round_tokens`, whose gradient passes straight through the rounding."""
    scales = rows.abs().amax(1, keepdim=True) * (clip / top) + SMALLEST
    exact = rows / scales
    codes = exact.detach().round().clamp_(-top - 1, top)
    errors = codes - exact.detach()
    if exact.requires_grad:  # a code follows its value, unless it is clipped
        errors = errors - errors.abs().gt_(0.5) * (exact - exact.detach())
    return (errors.square().mean(1, keepdim=True) * scales.square()).mean()
