"""Moving columns on the CPU."""

from torch import Tensor

from awq.ops.cpu_structs import CpuColumns
from awq.ops.cpu_support import dtype_number, launcher

_launch = launcher(CpuColumns)


def reorder_columns(x: Tensor, order: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    _copy(x, order, y)
    return y


def join_columns(*parts: Tensor) -> Tensor:
    widths = [part.shape[1] for part in parts]
    y = parts[0].new_empty(parts[0].shape[0], sum(widths))
    for part, columns in zip(parts, y.split(widths, dim=1), strict=True):
        _copy(part, None, columns)
    return y


def _copy(x: Tensor, order: Tensor | None, y: Tensor) -> None:
    tokens, features = x.shape
    _launch(x=x, order=order, y=y, tokens=tokens, features=features, y_stride=y.stride(0), dtype=dtype_number(x.dtype))
