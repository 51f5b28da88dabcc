"""Prompts, packed end to end and run a chunk at a time, so that activations stay small however long they are."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy
import torch
from torch import Tensor

from awq.engine.cache import Cache
from awq.engine.decoder import Batch, Decoder, Watch

CHUNK_TOKENS = {"cuda": 2048, "cpu": 512}

Piece = tuple[int, int, int]  # a sequence, and the positions at which its part of a chunk starts and ends


def prefill(
    decoder: Decoder, cache: Cache, prompts: Sequence[Sequence[int]], cached: Sequence[int], chunk_tokens: int | None
) -> Tensor:
    """Fills the cache from position `cached[b]` of each prompt. Returns the head's input [B, hidden]."""
    lengths = [len(prompt) for prompt in prompts]
    chunks = split(cached, lengths, chunk_tokens or CHUNK_TOKENS[decoder.device.type])
    packed = (_pack(decoder, cache, prompts, chunk) for chunk in chunks)
    return torch.cat([decoder.forward(embedded, batch, cache, last_rows) for embedded, batch, last_rows in packed])


def read(decoder: Decoder, cache: Cache, text: Sequence[int], watch: Watch | None = None) -> Tensor:
    """Fills the cache with one text. Returns the head's input at every position."""
    cache.arrange([len(text)], 0, [0])
    chunks = split([0], [len(text)], CHUNK_TOKENS[decoder.device.type])
    packed = (_pack(decoder, cache, [text], chunk) for chunk in chunks)
    return torch.cat([decoder.forward(embedded, batch, cache, watch=watch) for embedded, batch, _ in packed])


def split(starts: Sequence[int], ends: Sequence[int], limit: int) -> Iterator[list[Piece]]:
    chunk: list[Piece] = []
    free = limit
    for sequence, (start, end) in enumerate(zip(starts, ends, strict=True)):
        position = start
        while position < end:
            taken = min(free, end - position)
            chunk.append((sequence, position, position + taken))
            position, free = position + taken, free - taken
            if not free:
                yield chunk
                chunk, free = [], limit
    if chunk:
        yield chunk


def _pack(
    decoder: Decoder, cache: Cache, prompts: Sequence[Sequence[int]], chunk: list[Piece]
) -> tuple[Tensor, Batch, Tensor]:
    """The chunk's embeddings, where they stand, and the rows in which prompts end."""
    counts = [end - start for _, start, end in chunk]
    bounds = [0, *accumulate(counts)]
    key_starts = [cache.starts[sequence] for sequence, _, _ in chunk]
    positions = numpy.concatenate([numpy.arange(start, end) for _, start, end in chunk])
    columns: list[Any] = [
        numpy.concatenate([prompts[sequence][start:end] for sequence, start, end in chunk]),
        [row - 1 for row, (sequence, _, end) in zip(bounds[1:], chunk, strict=True) if end == len(prompts[sequence])],
        numpy.arange(len(positions)),
        positions,
        positions + numpy.repeat(key_starts, counts),
        bounds,
        key_starts,
        [end for _, _, end in chunk],
    ]
    joined = numpy.concatenate([numpy.asarray(column, dtype=numpy.int32) for column in columns])  # one copy for all
    tokens, last_rows, *indices = torch.from_numpy(joined).to(decoder.device).split([len(c) for c in columns])
    batch = Batch(indices[0], indices[1], indices[2], indices[3], indices[4], indices[5], max(counts))
    return decoder.embed(tokens), batch, last_rows
