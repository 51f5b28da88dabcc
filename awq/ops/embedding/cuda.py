"""The embedding on a GPU."""

import torch
from torch import Tensor

from awq.ops.cuda_structs import CudaGather
from awq.ops.cuda_support import launcher
from awq.ops.w4a16.cuda import tile_group
from awq.ops.w4a16.weight import PackedWeight


def gather(rows: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    words, spec, shape = weight
    y = rows.new_empty((*rows.shape, shape.inputs), dtype=dtype)
    launcher("gather", CudaGather, rows.device, dtype)(
        rows=rows,
        weight=words,
        y=y,
        tokens=rows.numel(),
        outputs=shape.outputs,
        inputs=shape.inputs,
        bits=spec.bits,
        group=tile_group(spec, shape),
        bfloat16=dtype is torch.bfloat16,
    )
    return y
