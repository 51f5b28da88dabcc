"""AWQ's GEMM format. For K inputs, N outputs and G groups:

qweight  int32 [K, N/8]  eight outputs a word; from the lowest nibble up: 0, 2, 4, 6, 1, 3, 5, 7
qzeros   int32 [G, N/8]  the same order
scales   fp16  [G, N]    bf16 in some checkpoints
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from awq.errors import CheckpointError, InputError
from awq.formats.plain import QuantizedWeight

TENSOR_NAMES = ("qweight", "qzeros", "scales")
CODES_PER_WORD = 8


def pack(weight: QuantizedWeight) -> dict[str, Tensor]:
    if weight.out_features % CODES_PER_WORD:
        raise InputError(
            f"The AWQ format needs a multiple of {CODES_PER_WORD} outputs, and this layer has {weight.out_features}. "
            "Leave the layer unquantized."
        )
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
    paired = words.T.reshape(-1).view(torch.uint8).view(-1, rows, 2, 2).permute(0, 3, 2, 1)  # word, a, c, row
    paired = paired.contiguous()
    return torch.stack([paired & 0xF, paired >> 4], dim=2).view(-1, rows)
