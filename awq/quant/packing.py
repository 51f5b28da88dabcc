"""4-bit codes in sequence, eight to a 32-bit word."""

import torch
from torch import Tensor
from torch.nn import functional

CODE_BITS = 4
CODES_PER_WORD = 32 // CODE_BITS


def words_for(codes: int) -> int:
    return -(-codes // CODES_PER_WORD)


def pack_rows(codes: Tensor, words: int) -> Tensor:
    """uint8 [rows, n] to int32 [rows, words], from the lowest nibble up, filled out with zeros."""
    if padding := words * CODES_PER_WORD - codes.shape[1]:
        codes = functional.pad(codes, (0, padding))
    return (codes[:, 0::2] | codes[:, 1::2] << 4).reshape(-1).view(torch.int32).view(-1, words)


def unpack_rows(words: Tensor, count: int) -> Tensor:
    """Integers [rows, words] to the first `count` codes of each row, as uint8."""
    pairs = words.contiguous().view(-1).view(torch.uint8)
    codes = pairs.new_empty((len(pairs), 2))
    torch.bitwise_and(pairs, 0xF, out=codes[:, 0])  # with no temporaries, which would double the memory
    torch.bitwise_right_shift(pairs, 4, out=codes[:, 1])
    return codes.view(len(words), -1)[:, :count]
