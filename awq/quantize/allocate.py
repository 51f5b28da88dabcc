"""Spending a budget: a spec for each layer, so that the sum of their predicted losses is least."""

from collections.abc import Mapping, Sequence

import torch

from awq.quant.spec import WeightSpec
from awq.quantize.plan import Plan

MIN_FILL = 0.98  # of the budget; headers come out a little smaller than planned
STEPS = 2**17  # in which the budget is counted

# For units that share a choice, the KL in nats that each spec is expected to add.
Losses = Mapping[tuple[str, ...], Mapping[WeightSpec | None, float]]


def allocate(plan: Plan, losses: Losses) -> dict[str, WeightSpec | None]:
    """The spec of each of the plan's units. One that has no losses can't be quantized, and gets None."""
    measured = {name for names in losses for name in names}
    unmeasured: dict[str, WeightSpec | None] = dict.fromkeys(name for name in plan.units if name not in measured)
    plan = plan.with_specs(unmeasured)
    plan.require_fit()
    assert plan.budget is not None
    sizes = [[sum(plan.unit_bytes(name, spec) for name in names) for spec in each] for names, each in losses.items()]
    most, least = plan.budget - plan.other_bytes, int(MIN_FILL * plan.budget) - plan.other_bytes
    chosen = knapsack(sizes, [list(each.values()) for each in losses.values()], least, most)
    specs = (list(each)[index] for each, index in zip(losses.values(), chosen, strict=True))
    return unmeasured | {name: spec for names, spec in zip(losses, specs, strict=True) for name in names}


def knapsack(sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]], least: int, most: int) -> list[int]:
    """One option of each item, with the least total loss. The total size is at most `most`, and `least` if it can be.

    The smallest options must fit. Sizes above those are rounded up to steps, so the result is exact to a step an item.
    """
    floor = sum(map(min, sizes))
    most = min(most, sum(map(max, sizes)))
    step = max(1, -(-(most - floor) // STEPS))
    extras = [[-(-(size - min(options)) // step) for size in options] for options in sizes]
    steps = (most - floor) // step + (len(sizes) if most == sum(map(max, sizes)) else 0)

    best = torch.full((steps + 1,), torch.inf, dtype=torch.float64, device="cpu")  # by the steps that are spent
    best[0], picks = 0, []
    for item_extras, item_losses in zip(extras, losses, strict=True):
        totals = best.new_full((len(item_extras), len(best)), torch.inf)
        for total, extra, loss in zip(totals, item_extras, item_losses, strict=True):
            total[extra:] = best[: max(0, len(best) - extra)] + loss
        best, pick = totals.min(0)
        picks.append(pick.to(torch.uint8))

    first = max(0, -(-(least - floor) // step))
    if not best[first:].isfinite().any():
        first = 0
    spent, chosen = first + int(best[first:].argmin()), []
    for item_extras, pick in zip(reversed(extras), reversed(picks), strict=True):
        chosen.append(int(pick[spent]))
        spent -= item_extras[chosen[-1]]
    return chosen[::-1]
