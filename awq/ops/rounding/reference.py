"""Rounding one panel in plain PyTorch."""

from torch import Tensor

from awq.quant.grid import nearest_code


def round_panel(aim: Tensor, error: Tensor, feedback: Tensor, max_code: int, table: Tensor | None) -> Tensor:
    """Rounds a panel in place: adds the feedback to `aim`, and subtracts the levels from `aim` and `error`."""
    for k, (target, made) in reversed(list(enumerate(zip(aim.split(1, 1), error.split(1, 1), strict=True)))):
        target.baddbmm_(feedback[:, k : k + 1, k + 1 :], error[:, k + 1 :])
        code = nearest_code(target.clone(), max_code, table)
        level = code if table is None else table[code]
        target.sub_(level)
        made.sub_(level)
    return aim
