"""The Kronecker transform, and the rounding of its results, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from awq.formats.plain import apply_factors
from awq.ops.kronecker import layout


class Tokens(NamedTuple):
    """Rounded tokens: `codes * scales[:, None]`."""

    codes: Tensor  # int8 [T, K]
    scales: Tensor  # fp32 [T]; not finite if the token wasn't

    def dequantize(self) -> Tensor:
        return self.codes * self.scales[:, None]


def transform(x: Tensor, factors: Tensor, columns: int, scale: float) -> Tensor:
    return (_widely_transformed(x, factors, columns) * scale).to(x.dtype)


def quantize(x: Tensor, factors: Tensor, columns: int, clip: float, bits: int) -> Tokens:
    return round_tokens(_widely_transformed(x, factors, columns).float(), clip, bits)


def round_tokens(x: Tensor, clip: float, bits: int) -> Tokens:
    top = highest_code(bits)
    scales = x.abs().amax(1) * (clip / top)
    return Tokens((x / scales[:, None]).nan_to_num_(0).round_().clamp_(-top - 1, top).to(torch.int8), scales)


def highest_code(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _widely_transformed(x: Tensor, factors: Tensor, columns: int) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    with torch.autocast(x.device.type, enabled=False):
        return apply_factors(wide, *layout.unpack(factors, x.shape[1] // columns, columns))
