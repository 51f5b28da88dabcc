"""A panel, as both devices' kernels take it."""

from typing import Any

from torch import Tensor


def fields(aim: Tensor, error: Tensor, feedback: Tensor, max_code: int, table: Tensor | None) -> dict[str, Any]:
    return {
        "aim": aim,
        "error": error,
        "feedback": feedback,
        "table": table,
        **dict(zip(("problems", "channels", "columns"), aim.shape, strict=True)),
        "max_code": max_code,
        "problem_stride": aim.stride(0),
        "feedback_problem_stride": feedback.stride(0),
        "feedback_row_stride": feedback.stride(1),
    }
