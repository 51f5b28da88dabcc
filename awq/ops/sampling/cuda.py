"""Sampling on a GPU."""

import torch
from torch import Tensor

from awq.ops.cuda_structs import CudaSampling
from awq.ops.cuda_support import launcher
from awq.ops.sampling.rows import SamplingInputs

SEGMENT_TOKENS, SEGMENT_BYTES = 128, 24  # `Segment` in awq_cuda/sampling/sampling.h


def sample(logits: Tensor, inputs: SamplingInputs, out: Tensor) -> Tensor:
    (rows, vocabulary), is_float32 = logits.shape, logits.dtype is torch.float32
    launcher("sample", CudaSampling, logits.device, torch.float16 if is_float32 else logits.dtype)(
        **inputs.fields(),
        logits=logits,
        scores=torch.empty_like(logits, dtype=torch.float32),
        segments=logits.new_empty((rows, -(-vocabulary // SEGMENT_TOKENS), SEGMENT_BYTES), dtype=torch.uint8),
        tokens=out,
        vocabulary=vocabulary,
        float32=is_float32,
        bfloat16=logits.dtype is torch.bfloat16,
    )
    return out
