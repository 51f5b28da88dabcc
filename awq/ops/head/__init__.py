"""The output head on the CPU, for a few tokens. It is up to half of the bytes that a small model reads per token."""

import functools

import torch
from torch import Tensor

from awq.errors import InputError, KernelError
from awq.ops.cpu_support import on_huge_pages
from awq.ops.dispatch import check_floats, warn_of_slow_path
from awq.ops.head import cpu, reference

__all__ = ["Head"]

_SCREEN_SHARE = 16  # the screen passes several times `top` rows, so it serves up to one in this many
_ROWS_AT_ONCE = 1024  # bounds the temporaries


class Head:
    """Logits in fp32 from a weight [vocabulary, features], which is neither copied nor rounded, and must not change."""

    def __init__(self, weight: Tensor) -> None:
        check_floats("weight", weight, "vocabulary, features")
        if weight.device.type != "cpu" or len(weight) == 0:
            raise InputError(f"`weight` needs rows on the CPU, and has {len(weight)} on {weight.device}.")
        self.weight = weight.detach().contiguous()

    def __call__(self, x: Tensor, top: int = 0) -> Tensor:
        """Maps x [tokens, features] to [tokens, vocabulary].

        With `top` = k, each token's k largest logits and their ties are as with 0, bit for bit, and any other may be
        minus infinity. That reads an int8 copy of the weight, and then only the rows that could be among the k.
        """
        check_floats("x", x, "tokens, features")
        vocabulary, features = self.weight.shape
        if x.shape[1] != features or x.device != self.weight.device:
            raise InputError(f"This head takes {features} features on the CPU, not {x.shape[1]} on {x.device}.")
        if top < 0:
            raise InputError(f"`top` is a number of logits, or 0 for all of them, not {top}.")
        if len(x) == 0:
            return x.new_empty((0, vocabulary), dtype=torch.float32)
        try:
            if 0 < top <= vocabulary // _SCREEN_SHARE:
                return cpu.logits(x.contiguous(), self.weight, self._screen, top)
            return cpu.logits(x.contiguous(), self._narrowest, None, 0)
        except KernelError as reason:
            warn_of_slow_path(str(reason))
            return reference.logits(x, self.weight)

    @functools.cached_property
    def _screen(self) -> Tensor:
        return cpu.build_screen(self.weight)

    @functools.cached_property
    def _narrowest(self) -> Tensor:
        """The weight in 16 bits if that changes no value, as when it came from a 16-bit checkpoint."""
        for dtype in (torch.bfloat16, torch.float16) if self.weight.dtype is torch.float32 else ():
            if all(torch.equal(rows.to(dtype).float(), rows) for rows in self.weight.split(_ROWS_AT_ONCE)):
                return on_huge_pages(torch.empty_like(self.weight, dtype=dtype)).copy_(self.weight)
        return self.weight
