"""Sampling on a GPU."""

import torch
from torch import Tensor

from awq.ops.cuda_structs import CudaSampling
from awq.ops.cuda_support import launcher
from awq.ops.sampling.rows import SamplingInputs


def sample(logits: Tensor, inputs: SamplingInputs, out: Tensor) -> Tensor:
    is_float32 = logits.dtype is torch.float32
    launcher("sample", CudaSampling, logits.device, torch.float16 if is_float32 else logits.dtype)(
        **inputs.fields(),
        logits=logits,
        scores=torch.empty_like(logits, dtype=torch.float32),
        tokens=out,
        vocabulary=logits.shape[1],
        float32=is_float32,
        bfloat16=logits.dtype is torch.bfloat16,
    )
    return out
