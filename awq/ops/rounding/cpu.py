"""Rounding one panel on the CPU."""

from torch import Tensor

from awq.ops.cpu_structs import CpuPanel
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.rounding.panel import fields

_launch = launcher(CpuPanel)


def round_panel(aim: Tensor, error: Tensor, feedback: Tensor, max_code: int, table: Tensor | None) -> Tensor:
    _launch(**fields(aim, error, feedback, max_code, table), dtype=dtype_number(aim.dtype))
    return aim
