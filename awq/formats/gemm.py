"""AWQ's GEMM format. For K inputs, N outputs and G groups:

qweight  int32 [K, N/8]  eight outputs a word; from the lowest nibble up: 0, 2, 4, 6, 1, 3, 5, 7
qzeros   int32 [G, N/8]  the same order
scales   fp16  [G, N]    bf16 in some checkpoints
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from awq.errors import CheckpointError
from awq.formats.nibbles import CODES_PER_WORD, Part
from awq.formats.plain import QuantizedWeight

TENSOR_NAMES = ("qweight", "qzeros", "scales")
_SLAB_WORDS = 1 << 19  # unpacked at a time, which bounds the temporaries


def layout(out_features: int, in_features: int, group_size: int) -> dict[str, Part]:
    words, groups = out_features // CODES_PER_WORD, in_features // group_size
    return {
        "qweight": Part((in_features, words), torch.int32),
        "qzeros": Part((groups, words), torch.int32),
        "scales": Part((groups, out_features), None),
    }


def pack(weight: QuantizedWeight) -> dict[str, Tensor]:
    weight.require("The AWQ format", outputs_multiple=CODES_PER_WORD)
    return {"qweight": _pack(weight.q), "qzeros": _pack(weight.zeros), "scales": weight.scales.T.contiguous()}


def unpack(tensors: Mapping[str, Tensor]) -> QuantizedWeight:
    qweight, qzeros, scales = (tensors[name] for name in TENSOR_NAMES)
    if not _consistent(qweight, qzeros, scales):
        found = ", ".join(f"{name} {tensors[name].dtype} {list(tensors[name].shape)}" for name in TENSOR_NAMES)
        raise CheckpointError(
            "An AWQ GEMM layer has qweight int32 [K, N/8], qzeros int32 [G, N/8] and scales [G, N], "
            f"with G dividing K; found {found}."
        )
    return QuantizedWeight(_unpack(qweight), _unpack(qzeros), scales.T.contiguous())


def _consistent(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> bool:
    return (
        all(tensor.dim() == 2 and tensor.numel() > 0 for tensor in (qweight, qzeros, scales))
        and qweight.dtype == qzeros.dtype == torch.int32
        and scales.is_floating_point()
        and qzeros.shape[1] == qweight.shape[1]
        and scales.shape == (len(qzeros), qweight.shape[1] * CODES_PER_WORD)
        and len(qweight) % len(qzeros) == 0
    )


# Within a word, output 4a + 2b + c is nibble b of byte 2c + a. Working on bytes moves a quarter of the memory.
def _pack(codes: Tensor) -> Tensor:
    """uint8 [N, rows] to int32 [rows, N/8]."""
    rows = codes.shape[1]
    split = codes.reshape(-1, 2, 2, 2, rows)  # word, a, b, c, row
    paired = split[:, :, 0] | split[:, :, 1] << 4
    return paired.permute(3, 0, 2, 1).reshape(-1).view(torch.int32).view(rows, -1)


def _unpack(words: Tensor) -> Tensor:
    """int32 [rows, N/8] to uint8 [N, rows]."""
    rows = len(words)
    codes = words.new_empty((words.shape[1], 2, 2, 2, rows), dtype=torch.uint8)  # word, a, b, c, row
    step = max(1, _SLAB_WORDS // rows)
    for columns, slab in zip(words.split(step, dim=1), codes.split(step), strict=True):
        paired = columns.T.reshape(-1).view(torch.uint8).view(-1, rows, 2, 2).permute(0, 3, 2, 1).contiguous()
        slab[:, :, 0], slab[:, :, 1] = paired & 0xF, paired >> 4
    return codes.view(-1, rows)
