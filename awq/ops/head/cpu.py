"""The output head on the CPU. awq_cpu/head/screen.h describes the int8 copy."""

import torch
from torch import Tensor

from awq.ops.cpu_structs import CpuLogits, CpuScreen
from awq.ops.cpu_support import dtype_number, launcher, on_huge_pages

_CHUNK = 32  # a row's codes are padded to a multiple of this
_BOUNDS_BYTES = 16  # after each row's codes

_build_screen = launcher(CpuScreen)
_logits = launcher(CpuLogits)


def build_screen(weight: Tensor) -> Tensor:
    vocabulary, features = weight.shape
    screen = weight.new_empty((vocabulary, features + -features % _CHUNK + _BOUNDS_BYTES), dtype=torch.int8)
    _build_screen(
        weight=weight, rows=on_huge_pages(screen), outputs=vocabulary, inputs=features, dtype=dtype_number(weight.dtype)
    )
    return screen


def logits(x: Tensor, weight: Tensor, screen: Tensor | None, top: int) -> Tensor:
    tokens, (vocabulary, features) = x.shape[0], weight.shape
    y = x.new_empty(tokens, vocabulary, dtype=torch.float32)
    head = CpuScreen(weight, screen, vocabulary, features, dtype_number(weight.dtype))
    _logits(x=x, y=y, head=head, tokens=tokens, top=top, dtype=dtype_number(x.dtype))
    return y
