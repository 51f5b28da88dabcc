"""AWQ's GEMV format. For K inputs, N outputs and G groups, padded to 8W:

qweight  int32 [N, K/8]  in sequence
qzeros   int32 [N, W]    in sequence
scales   fp16  [N, 8W]
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from awq.formats.awq import AwqFormat
from awq.formats.base import Part
from awq.formats.plain import QuantizedWeight
from awq.quant.packing import CODES_PER_WORD, pack_rows, unpack_rows, words_for
from awq.quant.spec import Shape, WeightSpec

_WIDTH_MULTIPLE = {64: 2, 32: 4}  # by group size; 1 for the others


class Gemv(AwqFormat):
    name = "gemv"

    def layout(self, spec: WeightSpec, shape: Shape) -> dict[str, Part]:
        width = zeros_width(spec, shape.inputs)
        return {
            "qweight": Part((shape.outputs, shape.inputs // CODES_PER_WORD), torch.int32),
            "qzeros": Part((shape.outputs, width), torch.int32),
            "scales": Part((shape.outputs, width * CODES_PER_WORD), None),
        }

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        weight.require("The GEMV format", inputs_multiple=CODES_PER_WORD)
        width = zeros_width(weight.spec, weight.in_features)
        return {
            "qweight": pack_rows(weight.q, words_for(weight.in_features)),
            "qzeros": pack_rows(weight.zeros, width),
            "scales": functional.pad(weight.scales, (0, width * CODES_PER_WORD - weight.scales.shape[1])),
        }

    def _unpack(self, tensors: Mapping[str, Tensor], spec: WeightSpec, shape: Shape) -> QuantizedWeight:
        groups = spec.groups(shape.inputs)
        q, zeros = unpack_rows(tensors["qweight"], shape.inputs), unpack_rows(tensors["qzeros"], groups)
        return QuantizedWeight(q, zeros, tensors["scales"][:, :groups])


def zeros_width(spec: WeightSpec, inputs: int) -> int:
    """The number of words W in a row of qzeros."""
    words = words_for(spec.groups(inputs))
    return words + -words % _WIDTH_MULTIPLE.get(spec.inputs_per_group(inputs), 1)
