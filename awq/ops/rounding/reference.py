"""Rounding one panel in plain PyTorch."""

from torch import Tensor


def round_panel(aim: Tensor, error: Tensor, feedback: Tensor, zeros: Tensor, max_code: int) -> Tensor:
    """Rounds a panel in place: adds the feedback to `aim`, and subtracts the levels from `aim` and `error`."""
    low, high = -zeros[:, None], max_code - zeros[:, None]
    for k, (target, made) in reversed(list(enumerate(zip(aim.split(1, 1), error.split(1, 1), strict=True)))):
        target.baddbmm_(feedback[:, k : k + 1, k + 1 :], error[:, k + 1 :])
        level = target.round().clamp_(low, high)
        target.sub_(level)
        made.sub_(level)
    return aim
