"""The activation-aware scales: one per input channel, trading each channel's error against its group's range."""

import torch
from torch import Tensor

from awq.quantize.rounding import factorize, rounding_order

SEARCH_STEPS = 12
SQUARINGS = 3  # a group's largest weight is smoothed into a 2**3-norm, so that near misses count too
SCALE_RANGE = (1 / 8, 32.0)  # keeps scaled activations and folded weights well inside fp16
MAX_ROWS = 4096  # of the weight, evenly spaced; more would not change the scales
TINY = 1e-20


def search_scales(weight: Tensor, gram: Tensor, group_size: int, channels: Tensor) -> Tensor:
    """Scales [K] for `weight` [N, K], equal wherever `channels` [K] are.

    Rounding with error feedback costs about `range(w * s)^2 * sum(cost / s^2)` for each group of each output, where
    `cost` is the part of a channel's energy that the channels after it can't stand in for. At the optimum each channel
    has the same share in both factors, and every step moves the scales toward that.
    """
    order = rounding_order(gram, group_size)
    cost = factorize(gram[order[:, None], order])[1][order.argsort()]
    energy = weight[:: -(-len(weight) // MAX_ROWS)].square()
    energy = energy / energy.mean().clamp(min=TINY)
    cost = cost / cost.median()
    _, channels = channels.unique(return_inverse=True)

    def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
        sums = [torch.zeros_like(x).index_put_((channels,), x, accumulate=True) for x in (numerator, denominator)]
        return ((sums[0] + TINY) / (sums[1] + TINY))[channels]

    scales = _normalized(ratio(cost, energy.mean(0)) ** 0.25)  # the optimum if the range were the RMS
    for _ in range(SEARCH_STEPS):
        range_part = _range_parts(energy * scales.square(), group_size)
        cost_part = (cost / scales.square()).view(-1, group_size)
        pull_up = cost_part * range_part.sum(1, keepdim=True)
        pull_down = range_part * cost_part.sum(1, keepdim=True)
        imbalance = ratio(pull_up.flatten(), pull_down.flatten()).clamp(0.01, 100)
        scales = _normalized(scales * imbalance ** (1 / (2**SQUARINGS + 2)))
    return scales


def _range_parts(energy: Tensor, group_size: int) -> Tensor:
    """Each channel's part [G, size] in the squared ranges of its group, summed over the outputs."""
    energy = energy.view(len(energy), -1, group_size)
    peak = energy.amax(2, keepdim=True).clamp(min=TINY)
    closeness = (energy / peak).clamp_(min=1e-4)  # its powers must not become denormals, which are slow
    for _ in range(SQUARINGS - 1):
        closeness.square_()
    return closeness.mul_(peak / closeness.sum(2, keepdim=True)).sum(0)


def _normalized(scales: Tensor) -> Tensor:
    return (scales / scales.median()).clamp(*SCALE_RANGE)
