"""Rounding one panel on a GPU."""

import torch
from torch import Tensor

from awq.ops.cuda_structs import CudaPanel
from awq.ops.cuda_support import launcher


def round_panel(aim: Tensor, error: Tensor, feedback: Tensor, zeros: Tensor, max_code: int) -> Tensor:
    problems, channels, columns = aim.shape
    launch = launcher("round_panel", CudaPanel, aim.device, torch.float16)  # it takes fp32, and every card has fp16
    launch(
        aim=aim,
        error=error,
        feedback=feedback,
        zeros=zeros,
        problems=problems,
        channels=channels,
        columns=columns,
        max_code=max_code,
        problem_stride=aim.stride(0),
        feedback_problem_stride=feedback.stride(0),
        feedback_row_stride=feedback.stride(1),
    )
    return aim
