"""The embedding on the CPU."""

import torch
from torch import Tensor

from awq.ops.cpu_structs import CpuGather
from awq.ops.cpu_support import dtype_number, launcher
from awq.ops.w4a16.weight import PackedWeight

_launch = launcher(CpuGather)


def gather(rows: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    words, spec, shape = weight
    y = rows.new_empty((*rows.shape, shape.inputs), dtype=dtype)
    _launch(
        rows=rows,
        weight=words,
        y=y,
        tokens=rows.numel(),
        outputs=shape.outputs,
        inputs=shape.inputs,
        bits=spec.bits,
        group_size=spec.group_size,
        dtype=dtype_number(dtype),
    )
    return y
