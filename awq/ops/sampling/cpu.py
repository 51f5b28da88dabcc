"""Sampling on the CPU."""

from torch import Tensor

from awq.ops.cpu_structs import CpuSampling
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.sampling.rows import SamplingInputs

_launch = launcher(CpuSampling)


def sample(logits: Tensor, inputs: SamplingInputs, out: Tensor) -> Tensor:
    _launch(**inputs.fields(), logits=logits, tokens=out, vocabulary=logits.shape[1], dtype=dtype_number(logits.dtype))
    return out
