"""The output head on the CPU. awq_cpu/head/screen.h describes the int8 copy."""

import torch
from torch import Tensor

from awq.ops.cpu_support import dtype_number, launcher, on_huge_pages

_CHUNK = 32  # a row's codes are padded to a multiple of this
_BOUNDS_BYTES = 16  # after each row's codes

_build_screen = launcher("build_screen")
_logits = launcher("logits")


def build_screen(weight: Tensor) -> Tensor:
    vocabulary, features = weight.shape
    screen = weight.new_empty((vocabulary, features + -features % _CHUNK + _BOUNDS_BYTES), dtype=torch.int8)
    _build_screen((weight, on_huge_pages(screen)), vocabulary, features, dtype_number(weight.dtype))
    return screen


def logits(x: Tensor, weight: Tensor, screen: Tensor | None, top: int) -> Tensor:
    y = x.new_empty((len(x), len(weight)), dtype=torch.float32)
    _logits((x, y, weight, screen), *weight.shape, dtype_number(weight.dtype), len(x), top, dtype_number(x.dtype))
    return y
