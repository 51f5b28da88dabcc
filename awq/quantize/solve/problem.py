"""What the solver rounds: weights [P, N, K], and the Hessians that say what their errors cost.

A Hessian can take gigabytes, so each function here takes over the tensors that it is given.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from awq.formats.plain import Transform
from awq.quantize.solve.hessian import Statistics, damp, divide, transform, transform_rows
from awq.quantize.solve.rotate.inputs import inverse_factors

# Damping, as a share of the typical channel's energy, is this factor times the inputs per calibration token:
# the less text there is, the less its correlations are trusted.
DAMPING = 4.0


@dataclass(frozen=True)
class Problem:
    """P weights, for their layers' inputs after division by `input_scales` and after any transform."""

    weight: Tensor  # fp32 [P, N, K]
    hessian: Tensor  # [P, K, K], positive definite
    input_scales: Tensor  # [P, K]
    inputs_per_token: Tensor  # [P]: K over the number of calibration tokens
    weight_factors: tuple[Tensor, ...] = ()  # the Kronecker factors that each row has passed

    def as_seen(self, weight: Tensor) -> Tensor:
        """A weight [P, any, K] for the layers' own inputs, as one for this problem's inputs."""
        weight = weight * self.input_scales[:, None]
        return transform_rows(weight, *self.weight_factors) if self.weight_factors else weight


def pose(weight: Tensor, statistics: Statistics, input_scales: Tensor | None = None) -> Problem:
    """The problem of rounding `weight`. The statistics are of inputs that were divided by any `input_scales` [P, K]."""
    inputs_per_token = weight.shape[2] / statistics.tokens.clamp(min=1)
    if input_scales is None:
        input_scales = weight.new_ones(len(weight), weight.shape[2])
    hessian = damp(statistics.hessian, DAMPING * inputs_per_token)
    return Problem(weight.mul_(input_scales[:, None]), hessian, input_scales, inputs_per_token)


def scaled(problem: Problem, scales: Tensor) -> Problem:
    """The same problem, for inputs that are divided by `scales` [P, K]."""
    assert not problem.weight_factors, "channels can't be scaled once a transform has mixed them"
    divide(problem.hessian, scales)
    problem.weight.mul_(scales[:, None])
    return replace(problem, input_scales=problem.input_scales * scales)


def transformed(problem: Problem, by: Transform) -> Problem:
    """The same problem, for transformed inputs. Its damping came first, while that could tell outliers apart."""
    factors = tuple(factor.T for factor in inverse_factors(by))
    transform(problem.hessian, by.left, by.right)
    transform_rows(problem.weight, *factors)
    return replace(problem, weight_factors=factors)
