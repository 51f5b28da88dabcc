"""Rounding one panel on a GPU."""

import torch
from torch import Tensor

from awq.ops.cuda_structs import CudaPanel
from awq.ops.cuda_support import launcher
from awq.ops.rounding.panel import fields


def round_panel(aim: Tensor, error: Tensor, feedback: Tensor, max_code: int, table: Tensor | None) -> Tensor:
    launch = launcher("round_panel", CudaPanel, aim.device, torch.float16)  # it takes fp32, and every card has fp16
    launch(**fields(aim, error, feedback, max_code, table))
    return aim
