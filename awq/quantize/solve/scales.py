"""The activation-aware scales: one per input channel, trading each channel's error against its group's range."""

import torch
from torch import Tensor

from awq.quant.grid import SEARCH_DTYPE, Grid
from awq.quantize.solve.gptq import rounding_order
from awq.quantize.solve.hessian import factorize, reorder
from awq.quantize.solve.problem import Problem

SEARCH_STEPS = 12
SQUARINGS = 3  # a group's largest weight is smoothed into a 2**3-norm, so that near misses count too
SCALE_RANGE = (1 / 8, 32.0)  # keeps scaled activations and folded weights well inside fp16
MAX_ROWS = 4096  # of the weight, evenly spaced; more would not change the scales
MAX_FOLD_ERROR = 2.0**-8  # relative, from storing a folded scale
TINY = 1e-20


def search_scales(problem: Problem, grid: Grid, channels: Tensor, importance: Tensor | None = None) -> Tensor:
    """Scales [P, K] for a problem, equal wherever `channels` [K] are. Rows count by their `importance` [N].

    Rounding with the GPTQ update costs about `range(w * s)^2 * sum(cost / s^2)` for each group of each output, where
    `cost` is the part of a channel's energy that the channels after it can't stand in for. At the optimum each channel
    has the same share in both factors, and every step moves the scales toward that.
    """
    weight, hessian = problem.weight, problem.hessian
    group_size = grid.spec.inputs_per_group(weight.shape[2])
    cost = rounding_costs(hessian, group_size)
    stride = -(-weight.shape[1] // MAX_ROWS)
    energy = weight[:, ::stride].square()
    if importance is not None:
        energy *= importance[::stride, None]
    energy /= energy.mean((1, 2), keepdim=True).clamp(min=TINY)
    cost = cost / _median(cost)
    _, channels = channels.unique(return_inverse=True)

    # The optimum if the range were the RMS.
    scales = normalized((pooled(cost, channels) / pooled(energy.mean(1), channels)) ** 0.25)
    for _ in range(SEARCH_STEPS):
        range_part = _range_parts(energy * scales[:, None].square(), group_size)
        cost_part = (cost / scales.square()).unflatten(1, (-1, group_size))
        pull_up = cost_part * range_part.sum(2, keepdim=True)
        pull_down = range_part * cost_part.sum(2, keepdim=True)
        imbalance = (pooled(pull_up.flatten(1), channels) / pooled(pull_down.flatten(1), channels)).clamp(0.01, 100)
        scales = normalized(scales * imbalance ** (1 / (2**SQUARINGS + 2)))
    return scales


def rounding_costs(hessian: Tensor, group_size: int) -> Tensor:
    """What each channel's squared miss [P, K] adds to the output error, when GPTQ rounds groups of this size."""
    order = rounding_order(hessian, group_size)
    return factorize(reorder(hessian.clone(), order))[1].gather(1, order.argsort(dim=1))


def pooled(values: Tensor, channels: Tensor) -> Tensor:
    """For each of `values` [P, K], the sum of those with the same number in `channels` [K], which are below K."""
    return values.new_zeros(values.T.shape).index_put_((channels,), values.T, accumulate=True)[channels].T + TINY


def normalized(scales: Tensor) -> Tensor:
    return (scales / _median(scales)).clamp(*SCALE_RANGE)


def storable_in_scales(divisor: Tensor, scales: Tensor) -> Tensor:
    """`divisor` [..., N], but 1 for each rounded row whose `scales` [..., N, G] it would push out of their type."""
    divided = scales.float().abs().amax(-1) / divisor
    return divisor.where((divided.to(SEARCH_DTYPE) / divided - 1).abs() <= MAX_FOLD_ERROR, 1)


def storable_in_norm(divisor: Tensor, weight: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    """The nearest divisor for which a norm that multiplies by `offset + weight` can be stored in `dtype`."""
    gain = weight + offset
    divisor = gain / ((gain / divisor - offset).to(dtype).float() + offset)
    return divisor.where(divisor.isfinite() & (divisor > 0), 1)


def _range_parts(energy: Tensor, group_size: int) -> Tensor:
    """Each channel's part [P, G, size] in the squared ranges of its group, summed over the outputs."""
    energy = energy.unflatten(2, (-1, group_size))
    peak = energy.amax(3, keepdim=True).clamp(min=TINY)
    closeness = energy.div_(peak).clamp_(min=1e-4)  # its powers must not become denormals, which are slow
    for _ in range(SQUARINGS - 1):
        closeness.square_()
    return closeness.mul_(peak / closeness.sum(3, keepdim=True)).sum(1)


def _median(values: Tensor) -> Tensor:
    return values.quantile(0.5, 1, keepdim=True, interpolation="lower")
