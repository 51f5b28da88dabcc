"""Rounding with the GPTQ update: sequential over the input channels, parallel over everything else."""

from torch import Tensor

from awq.ops.dispatch import run_kernel
from awq.ops.rounding import reference

CPU_PANEL, GPU_PANEL = 64, 16  # channels between two matrix products


def sweep(
    base: Tensor, aim: Tensor, feedback: Tensor, max_code: int, table: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Round channel k to the level nearest `aim[k] + feedback[k, k + 1:] @ (base - levels)[k + 1:]`, the last k first.

    For P problems in fp32: `base` and `aim` [P, channels, columns], and `feedback` [P, channels, channels]. The levels
    are the codes from 0 to `max_code`, or their rising values in a `table`, whose size is a power of two.
    Returns `base - levels`, and by how much each level missed its aim.
    """
    error, aim = (tensor.new_empty(tensor.shape).copy_(tensor) for tensor in (base, aim))
    feedback, channels, width = feedback.contiguous(), base.shape[1], CPU_PANEL if base.is_cpu else GPU_PANEL
    for start in reversed(range(0, channels, width)):
        part = slice(start, end := min(start + width, channels))
        if end < channels:
            aim[:, part].baddbmm_(feedback[:, part, end:], error[:, end:])
        run_kernel(reference.round_panel, aim[:, part], error[:, part], feedback[:, part, part], max_code, table)
    return error, aim
