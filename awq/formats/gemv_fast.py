"""AWQ's GEMV-fast format. For K inputs, N outputs and G groups, padded to 8W as in GEMV:

qweight  int16 [N/4, K]  tiles of 4 outputs by 64 inputs; each 32 inputs in the order 0, 8, 16, 24, 1, 9, 17, ...
qzeros   fp16  [8W, N]   minus the scale times the zero point
scales   fp16  [8W, N]
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from awq.errors import InputError
from awq.formats.awq import AwqFormat
from awq.formats.base import Part
from awq.formats.gemv import zeros_width
from awq.formats.plain import QuantizedWeight
from awq.quant.packing import CODES_PER_WORD, pack_rows, unpack_rows
from awq.quant.spec import Shape, WeightSpec

TILE_OUTPUTS = 4
TILE_INPUTS = 64
_ZERO_TOLERANCE = 0.1  # in codes; rounding the product to bf16 moves a zero point by at most 0.06


class GemvFast(AwqFormat):
    name = "gemv_fast"

    def layout(self, spec: WeightSpec, shape: Shape) -> dict[str, Part]:
        padded = Part((zeros_width(spec, shape.inputs) * CODES_PER_WORD, shape.outputs), None)
        qweight = Part((shape.outputs // TILE_OUTPUTS, shape.inputs), torch.int16)
        return {"qweight": qweight, "qzeros": padded, "scales": padded}

    # Input 8a + 2b + c of each 32 is stored at 8b + 4c + a.
    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        weight.require("The GEMV-fast format", TILE_OUTPUTS, TILE_INPUTS)
        inputs = weight.in_features
        # tile row, output, tile, half, a, b, c
        split = weight.q.reshape(-1, TILE_OUTPUTS, inputs // TILE_INPUTS, 2, 4, 4, 2)
        tiles = split.permute(0, 2, 1, 3, 5, 6, 4).reshape(-1, TILE_OUTPUTS * inputs)
        offsets = -(weight.scales.float() * weight.zeros).to(weight.scales.dtype)
        padding = (0, 0, 0, zeros_width(weight.spec, inputs) * CODES_PER_WORD - weight.scales.shape[1])
        return {
            "qweight": pack_rows(tiles, inputs // 2).view(torch.int16),
            "qzeros": functional.pad(offsets.T, padding).contiguous(),
            "scales": functional.pad(weight.scales.T, padding).contiguous(),
        }

    def _unpack(self, tensors: Mapping[str, Tensor], spec: WeightSpec, shape: Shape) -> QuantizedWeight:
        if (inputs := shape.inputs) % TILE_INPUTS:
            raise InputError(f"The GEMV-fast format needs a multiple of {TILE_INPUTS} inputs, not {inputs}.")
        tiles = unpack_rows(tensors["qweight"], TILE_OUTPUTS * inputs)
        # tile row, tile, output, half, b, c, a
        split = tiles.view(-1, inputs // TILE_INPUTS, TILE_OUTPUTS, 2, 4, 2, 4)
        q = split.permute(0, 2, 1, 3, 6, 4, 5).reshape(-1, inputs)

        scales, offsets = (tensors[name][: spec.groups(inputs)].T.contiguous() for name in ("scales", "qzeros"))
        exact = torch.where(offsets == 0, 0, -offsets.float() / scales.float())
        zeros = exact.round().clamp(0, spec.max_code)
        if not ((exact - zeros).abs() <= _ZERO_TOLERANCE).all():
            raise InputError(f"Its qzeros are not minus its scales times a zero point from 0 to {spec.max_code}.")
        return QuantizedWeight(q, zeros.to(torch.uint8), scales)

    def _shape_of_codes(self, rows: int, columns: int) -> Shape:
        return Shape(rows * TILE_OUTPUTS, columns)
