"""Rounding to 4 bits for the least output error, `trace(E H E')` for a weight error E and a Gram matrix H.

Weights are held transposed, [K, N], so that one input channel is one contiguous row. No step reads a value back from
the device.
"""

import torch
from torch import Tensor

from awq.formats.plain import MAX_CODE, QuantizedWeight

SCALE_DTYPE = torch.float16
SMALLEST_STEP = 2.0**-24  # of fp16
# Steps to try, as shares of the one that just spans a group. Below 1 they clip its extremes.
CLIPS = [1 + index / 60 for index in range(-12, 4)]
LONG_GROUP_CLIPS = [1 - index / 25 for index in range(16)]
MAX_TRIAL_GROUP = 128  # up to this size, every clip gets a full trial with error feedback
REFINING_SWEEPS = 3
PANEL = 16  # channels between two matrix products; inside a panel the feedback is a vector product


def rounding_order(gram: Tensor, group_size: int) -> Tensor:
    """Loud channels first, while many others remain to absorb their error. Groups stay whole: no table is stored."""
    energy = gram.diagonal().view(-1, group_size)
    groups = energy.mean(1).argsort(descending=True, stable=True)
    within = energy[groups].argsort(dim=1, descending=True, stable=True)
    return (groups[:, None] * group_size + within).flatten()


def factorize(gram: Tensor) -> tuple[Tensor, Tensor]:
    """`gram = feedback' diag(cost) feedback`, with `feedback` unit lower triangular.

    Rounding channel k toward `w[k] + feedback[k, :k] @ (w - q)[:k]` then adds `cost[k]` times its squared miss to the
    output error. This is GPTQ's update, without inverting the matrix.
    """
    root = torch.linalg.cholesky(gram.flip(0, 1)).T.flip(0, 1).contiguous()
    pivots = root.diagonal().clone()
    return root.div_(pivots[:, None]), pivots.square()


def round_weight(weight: Tensor, gram: Tensor, group_size: int) -> QuantizedWeight:
    """Quantize an fp32 `weight` [N, K] for inputs with the positive definite `gram` [K, K]."""
    order = rounding_order(gram, group_size)
    gram = gram[order[:, None], order]
    target = weight.T[order].contiguous()
    levels, zeros, steps = _round_groups(target, gram, group_size)
    for _ in range(REFINING_SWEEPS):
        _refine(target, gram, levels, zeros, steps)

    codes = (levels + zeros[:, None]).flatten(0, 1).to(torch.uint8)
    groups = (order[::group_size] // group_size).argsort()
    return QuantizedWeight(
        codes[order.argsort()].T.contiguous(),
        zeros[groups].T.to(torch.uint8).contiguous(),
        steps[groups].T.to(SCALE_DTYPE).contiguous(),
    )


def _round_groups(target: Tensor, gram: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The greedy pass: levels `q - zero` [G, size, N], zeros [G, N] and steps [G, N]."""
    feedback, cost = factorize(gram)
    error = torch.empty_like(target)
    results = []
    for start in range(0, len(target), size):
        group = slice(start, start + size)
        local = feedback[group, group]
        # The group's best unrounded weights, given the errors made so far.
        carried = torch.linalg.solve_triangular(local, feedback[group, :start] @ error[:start], upper=False)
        levels, zero, step = _round_group((target[group] + carried).contiguous(), local, cost[group])
        error[group] = target[group] - levels * step
        results.append((levels, zero, step))
    levels, zeros, steps = map(torch.stack, zip(*results, strict=True))
    return levels, zeros, steps


def _round_group(weight: Tensor, feedback: Tensor, cost: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round one group [size, N] on several grids at once, and keep each output's best."""
    size, outputs = weight.shape
    zeros, steps = _grids(weight, CLIPS) if size <= MAX_TRIAL_GROUP else _best_plain_grid(weight, cost)
    exact = (weight[:, None] / steps).flatten(1)  # [size, grids * N], in steps
    levels, misses = _sweep(exact, exact.clone(), feedback, zeros.flatten())
    best = ((cost @ misses.square_()).view_as(steps) * steps.square()).argmin(0, keepdim=True)
    levels = levels.view(size, -1, outputs).gather(1, best.expand(size, 1, outputs))[:, 0]
    return levels, zeros.gather(0, best)[0], steps.gather(0, best)[0]


def _grids(weight: Tensor, clips: list[float]) -> tuple[Tensor, Tensor]:
    """Zeros and steps [clips, N], centred on each output's range. That always includes 0, as a zero point must."""
    low, high = weight.amin(0).clamp(max=0), weight.amax(0).clamp(min=0)
    span = (high - low) / MAX_CODE
    steps = _as_stored(torch.stack([span * clip for clip in clips]))
    zeros = (MAX_CODE / 2 - (high + low) / 2 / steps).round().clamp(0, MAX_CODE)
    return zeros, steps


def _best_plain_grid(weight: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
    """Over a long group, luck evens out, so rounding to nearest predicts the best clip."""
    zeros, steps = _grids(weight, LONG_GROUP_CLIPS)
    errors = [
        cost @ ((weight / step).round().clamp(-zero, MAX_CODE - zero) * step - weight).square()
        for zero, step in zip(zeros, steps, strict=True)
    ]
    best = torch.stack(errors).argmin(0, keepdim=True)
    return zeros.gather(0, best), steps.gather(0, best)


def _refine(target: Tensor, gram: Tensor, levels: Tensor, zeros: Tensor, steps: Tensor) -> None:
    """One sweep of coordinate descent, in place: each code and then each step moves to its best, the rest held."""
    size = levels.shape[1]
    error = target - (levels * steps[:, None]).flatten(0, 1)
    for index, step in enumerate(steps):
        group = slice(index * size, (index + 1) * size)
        local = gram[group, group]
        energy = local.diagonal()[:, None]
        pull = gram[group] @ error / step  # minus half the error's gradient, in steps
        old = levels[index]
        new, _ = _sweep(old, old + pull / energy, local / energy, zeros[index])
        pull -= local @ (new - old)
        stretch = (new * pull).sum(0) / (new * (local @ new)).sum(0)
        step.copy_(_as_stored(step * (1 + stretch.nan_to_num(0, 0, 0))))  # all-zero levels give 0 / 0
        levels[index] = new
        error[group] = target[group] - new * step


def _sweep(base: Tensor, aim: Tensor, feedback: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """Round row k to the level nearest `aim[k] + feedback[k, :k] @ (base - levels)[:k]`, for each k in turn.

    Returns the levels, and by how much each missed. `aim` is consumed.
    """
    low, high = -zeros, MAX_CODE - zeros
    levels, error = torch.empty_like(base), torch.empty_like(base)
    for start in range(0, len(base), PANEL):
        panel = slice(start, start + PANEL)
        if start:
            aim[panel].addmm_(feedback[panel, :start], error[:start])
        for k in range(len(base))[panel]:
            row = aim[k].addmv_(error[start:k].T, feedback[k, start:k]) if k > start else aim[k]
            level = torch.round(row, out=levels[k]).clamp_(low, high)
            torch.sub(base[k], level, out=error[k])
    return levels, aim.sub_(levels)


def _as_stored(steps: Tensor) -> Tensor:
    """Codes are chosen against the steps that the checkpoint will hold, which are never zero."""
    return steps.clamp(min=SMALLEST_STEP).to(SCALE_DTYPE).float()
