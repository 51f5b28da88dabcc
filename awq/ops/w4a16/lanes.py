"""Codes of any width in the lanes of int32 words, as awq_common/code_lanes.h draws them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class _BitRun(NamedTuple):
    """A code's bits from `place` up, which lie at `shift` in each lane of a word."""

    word: int
    shift: int
    place: int
    mask: int  # of the piece at the bottom of each lane


def to_lanes(codes: Sequence[Tensor], bits: int) -> list[Tensor]:
    """The `bits` words that hold `codes`. There is one of those for each bit of a lane, with a code in each lane."""
    words = [torch.zeros_like(codes[0]) for _ in range(bits)]
    for index, code in enumerate(codes):
        pieces = list(_pieces(len(codes), bits, index))
        for word, shift, place, mask in pieces:
            words[word].add_(code if len(pieces) == 1 else code >> place & mask, alpha=1 << shift)
    return words


def from_lanes(words: Sequence[Tensor], lane_bits: int) -> Iterator[Tensor]:
    """The inverse of `to_lanes`."""
    for index in range(lane_bits):
        first, *rest = _pieces(lane_bits, len(words), index)
        code = (words[first.word] >> first.shift).bitwise_and_(first.mask)
        for word, shift, place, mask in rest:
            code.add_(words[word] >> shift & mask, alpha=1 << place)
        yield code


def _pieces(lane_bits: int, bits: int, code: int) -> Iterator[_BitRun]:
    (whole, spare), place = divmod(lane_bits, bits), 0
    while place < bits:
        if code < whole * bits:
            word, shift, size = code // whole, code % whole * bits, bits
        else:
            word, used = divmod((code - whole * bits) * bits + place, spare)
            shift, size = lane_bits - spare + used, min(spare - used, bits - place)
        mask = sum((1 << size) - 1 << lane for lane in range(0, 32, lane_bits))
        yield _BitRun(word, shift, place, mask - (mask >> 31 << 32))  # as a signed word
        place += size
