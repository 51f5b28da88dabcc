import torch
from torch import Tensor

from awq.ops.cuda_support import launch


def round_panel(aim: Tensor, error: Tensor, feedback: Tensor, zeros: Tensor, max_code: int) -> Tensor:
    strides = aim.stride(0), *feedback.stride()[:2]
    launch("round_panel", aim, error, feedback, zeros, *aim.shape, max_code, *strides, dtype=torch.float16)
    return aim
