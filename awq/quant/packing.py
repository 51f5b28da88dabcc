"""Codes in sequence: a row is one stream of bits, from the lowest bit of its first 32-bit word up."""

import math

import torch
from torch import Tensor
from torch.nn import functional

CODE_BITS = 4  # in AWQ's formats, and in W4A8 and W4A4
WORD_BITS = 32
CODES_PER_WORD = WORD_BITS // CODE_BITS
PLANE_RUN = 32  # codes, which fill whole words at any width


def words_for(codes: int, bits: int = CODE_BITS) -> int:
    return -(-codes * bits // 32)


def pack_rows(codes: Tensor, words: int, bits: int = CODE_BITS) -> Tensor:
    """uint8 [rows, n] to int32 [rows, words], filled out with zeros."""
    period, size = _period(bits)
    periods = -(-4 * words // size)
    if padding := periods * period - codes.shape[1]:
        codes = functional.pad(codes, (0, padding))
    stream = codes.new_zeros((len(codes), periods, size))
    for index in range(period):
        byte, shift = divmod(index * bits, 8)
        stream[..., byte].add_(codes[:, index::period], alpha=1 << shift)  # which drops what doesn't fit the byte
        if shift + bits > 8:
            stream[..., byte + 1].add_(codes[:, index::period] >> 8 - shift)
    return stream.flatten(1)[:, : 4 * words].reshape(-1).view(torch.int32).view(-1, words)


def unpack_rows(words: Tensor, count: int, bits: int = CODE_BITS) -> Tensor:
    """Integers [rows, words] to the first `count` codes of each row, as uint8."""
    period, size = _period(bits)
    stream = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if padding := -stream.shape[1] % size:
        stream = functional.pad(stream, (0, padding))
    stream = stream.reshape(-1, size)
    codes = stream.new_empty((len(stream), period))
    for index in range(period):
        byte, shift = divmod(index * bits, 8)
        torch.bitwise_right_shift(stream[:, byte], shift, out=codes[:, index])  # a temporary would add to the peak
        if shift + bits > 8:
            codes[:, index].add_(stream[:, byte + 1], alpha=1 << 8 - shift)
    return codes.bitwise_and_(2**bits - 1).view(len(words), -1)[:, :count]


def pack_planes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [rows, n] to int32 [rows, n * bits / 32], where no code crosses a word.

    Each run of 32 codes is cut into planes of 4, 2 and 1 bits, from the lowest bits up, and those follow one another.
    """
    runs = codes.reshape(-1, PLANE_RUN)
    planes = [pack_rows(runs >> shift & (2**width - 1), width, width) for shift, width in _planes(bits)]
    return torch.cat(planes, 1).view(len(codes), -1)


def unpack_planes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_planes`."""
    runs = words.reshape(-1, bits)
    codes = runs.new_zeros((len(runs), PLANE_RUN), dtype=torch.uint8)
    for shift, width in _planes(bits):
        codes.add_(unpack_rows(runs[:, shift : shift + width], PLANE_RUN, width), alpha=1 << shift)
    return codes.view(len(words), -1)


def _planes(bits: int) -> list[tuple[int, int]]:
    """Each plane's first bit in a code, which is also its first word in a run, and its width."""
    return [(bits & -2 * width, width) for width in (4, 2, 1) if bits & width]


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    common = math.gcd(8, bits)
    return 8 // common, bits // common
