"""AWQ's GEMV format. For K inputs, N outputs and G groups, padded to 8W:

qweight  int32 [N, K/8]  in sequence
qzeros   int32 [N, W]    in sequence
scales   fp16  [N, 8W]
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from awq.formats.nibbles import CODES_PER_WORD, Part, pack_rows, unpack_rows, words_for
from awq.formats.plain import QuantizedWeight

_WIDTH_MULTIPLE = {64: 2, 32: 4}  # by group size; 1 for the others


def zeros_width(in_features: int, group_size: int) -> int:
    """W."""
    words = words_for(in_features // group_size)
    return words + -words % _WIDTH_MULTIPLE.get(group_size, 1)


def layout(out_features: int, in_features: int, group_size: int) -> dict[str, Part]:
    width = zeros_width(in_features, group_size)
    return {
        "qweight": Part((out_features, in_features // CODES_PER_WORD), torch.int32),
        "qzeros": Part((out_features, width), torch.int32),
        "scales": Part((out_features, width * CODES_PER_WORD), None),
    }


def pack(weight: QuantizedWeight) -> dict[str, Tensor]:
    weight.require("The GEMV format", inputs_multiple=CODES_PER_WORD)
    width = zeros_width(weight.in_features, weight.group_size)
    return {
        "qweight": pack_rows(weight.q, words_for(weight.in_features)),
        "qzeros": pack_rows(weight.zeros, width),
        "scales": functional.pad(weight.scales, (0, width * CODES_PER_WORD - weight.scales.shape[1])),
    }


def unpack(tensors: Mapping[str, Tensor], group_size: int) -> QuantizedWeight:
    """The tensors must be as `layout` says."""
    inputs = tensors["qweight"].shape[1] * CODES_PER_WORD
    groups = inputs // group_size
    q, zeros = unpack_rows(tensors["qweight"], inputs), unpack_rows(tensors["qzeros"], groups)
    return QuantizedWeight(q, zeros, tensors["scales"][:, :groups])
