"""AWQ's GEMM format. For K inputs, N outputs and G groups:

qweight  int32 [K, N/8]  eight outputs a word; from the lowest nibble up: 0, 2, 4, 6, 1, 3, 5, 7
qzeros   int32 [G, N/8]  the same order
scales   fp16  [G, N]    bf16 in some checkpoints
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from awq.formats.awq import AwqFormat
from awq.formats.base import Part
from awq.formats.plain import QuantizedWeight
from awq.quant.packing import CODES_PER_WORD
from awq.quant.spec import Shape, WeightSpec

_SLAB_WORDS = 1 << 19  # unpacked at a time, which bounds the temporaries


class Gemm(AwqFormat):
    name = "gemm"

    def layout(self, spec: WeightSpec, shape: Shape) -> dict[str, Part]:
        words, groups = shape.outputs // CODES_PER_WORD, spec.groups(shape.inputs)
        return {
            "qweight": Part((shape.inputs, words), torch.int32),
            "qzeros": Part((groups, words), torch.int32),
            "scales": Part((groups, shape.outputs), None),
        }

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        weight.require("The AWQ format", outputs_multiple=CODES_PER_WORD)
        qweight, qzeros = _interleave(weight.q), _interleave(weight.zeros)
        return {"qweight": qweight, "qzeros": qzeros, "scales": weight.scales.T.contiguous()}

    def _unpack(self, tensors: Mapping[str, Tensor], spec: WeightSpec, shape: Shape) -> QuantizedWeight:
        q, zeros = _deinterleave(tensors["qweight"]), _deinterleave(tensors["qzeros"])
        return QuantizedWeight(q, zeros, tensors["scales"].T.contiguous())

    def title(self, spec: WeightSpec) -> str:
        return "AWQ GEMM"

    def _shape_of_codes(self, rows: int, columns: int) -> Shape:
        return Shape(columns * CODES_PER_WORD, rows)


# Within a word, output 4a + 2b + c is nibble b of byte 2c + a. Working on bytes moves a quarter of the memory.
def _interleave(codes: Tensor) -> Tensor:
    """uint8 [N, rows] to int32 [rows, N/8]."""
    rows = codes.shape[1]
    split = codes.reshape(-1, 2, 2, 2, rows)  # word, a, b, c, row
    paired = split[:, :, 0] | split[:, :, 1] << 4
    return paired.permute(3, 0, 2, 1).reshape(-1).view(torch.int32).view(rows, -1)


def _deinterleave(words: Tensor) -> Tensor:
    """int32 [rows, N/8] to uint8 [N, rows]."""
    rows = len(words)
    codes = words.new_empty((words.shape[1], 2, 2, 2, rows), dtype=torch.uint8)  # word, a, b, c, row
    step = max(1, _SLAB_WORDS // rows)
    for columns, slab in zip(words.split(step, dim=1), codes.split(step), strict=True):
        paired = columns.T.reshape(-1).view(torch.uint8).view(-1, rows, 2, 2).permute(0, 3, 2, 1).contiguous()
        slab[:, :, 0], slab[:, :, 1] = paired & 0xF, paired >> 4
    return codes.view(-1, rows)
