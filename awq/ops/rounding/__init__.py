"""Rounding with the GPTQ update: sequential over the input channels, parallel over everything else."""

from torch import Tensor

from awq.ops.dispatch import run_kernel
from awq.ops.rounding import reference

PANEL = 16  # channels between two matrix products


def sweep(base: Tensor, aim: Tensor, feedback: Tensor, zeros: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Round channel k to the level nearest `aim[k] + feedback[k, k + 1:] @ (base - levels)[k + 1:]`, the last k first.

    For P problems in fp32: `base` and `aim` [P, channels, columns], `feedback` [P, channels, channels], and `zeros`
    [P, columns]. A level is a code from 0 to `max_code`, less its zero.
    Returns `base - levels`, and by how much each level missed its aim.
    """
    error, aim = (tensor.new_empty(tensor.shape).copy_(tensor) for tensor in (base, aim))
    feedback, zeros = feedback.contiguous(), zeros.contiguous()
    channels = base.shape[1]
    for start in reversed(range(0, channels, PANEL)):
        end = min(start + PANEL, channels)
        if end < channels:
            aim[:, start:end].baddbmm_(feedback[:, start:end, end:], error[:, end:])
        panel = aim[:, start:end], error[:, start:end], feedback[:, start:end, start:end], zeros, max_code
        if base.device.type == "cpu":  # there a call costs little beside its arithmetic
            reference.round_panel(*panel)
        else:
            run_kernel(reference.round_panel, *panel)
    return error, aim
