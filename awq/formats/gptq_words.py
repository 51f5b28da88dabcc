"""How GPTQ's tools put codes and zero points into words. They agree on the common cases only."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from awq.quant.packing import PLANE_RUN, pack_planes, pack_rows, unpack_planes, unpack_rows, words_for

_SKEWED_WORDS = (0x24924924, 0x92492492 - 2**32, 0x49249249)  # in turn


class Offset(Enum):
    """What was done to the zero points. Those that take 1 from each differ in what becomes of a zero point of 0."""

    NONE = auto()
    WRAPPED = auto()  # it is stored as the highest code
    BORROWED = auto()  # GPTQModel subtracts whole words, so it also takes 1 from its neighbour, except at 3 bits
    SKEWED = auto()  # the same before GPTQModel 7, which at 3 bits took `_SKEWED_WORDS` from each row


@dataclass(frozen=True)
class Packing:
    """Between uint8 [rows, n] and int32 [rows, words]."""

    offset: Offset = Offset.NONE
    is_planar: bool = False

    def multiple(self, bits: int) -> int:
        """The fewest codes that fill whole words."""
        return PLANE_RUN // math.gcd(PLANE_RUN, bits) if not self.has_planes(bits) else PLANE_RUN

    def has_planes(self, bits: int) -> bool:
        return self.is_planar and bits.bit_count() > 1

    def pack(self, codes: Tensor, bits: int) -> Tensor:
        if self.has_planes(bits):
            return pack_planes(codes, bits)
        return pack_rows(codes, words_for(codes.shape[1], bits), bits)

    def unpack(self, words: Tensor, count: int, bits: int) -> Tensor:
        return unpack_planes(words, bits) if self.has_planes(bits) else unpack_rows(words, count, bits)

    def pack_zeros(self, zeros: Tensor, bits: int) -> Tensor:
        if self._shifts_each(bits):
            return self.pack((zeros - 1) & (2**bits - 1), bits)
        words = self.pack(zeros, bits)
        return words - self._subtracted(words, bits)

    def unpack_zeros(self, words: Tensor, count: int, bits: int) -> Tensor:
        if self._shifts_each(bits):
            return (self.unpack(words, count, bits) + 1) & (2**bits - 1)
        return self.unpack(words + self._subtracted(words, bits), count, bits)

    def _shifts_each(self, bits: int) -> bool:
        if self.offset is Offset.NONE or (self.offset, bits) == (Offset.SKEWED, 3):
            return False
        return self.offset is Offset.WRAPPED or bits.bit_count() > 1

    def _subtracted(self, words: Tensor, bits: int) -> Tensor | int:
        """What the tool takes from each word of a row."""
        if self.offset is Offset.NONE:
            return 0
        if bits == 3:
            return words.new_tensor(_SKEWED_WORDS)[torch.arange(words.shape[1], device=words.device) % 3]
        return (2**32 - 1) // (2**bits - 1)  # a 1 in each code
