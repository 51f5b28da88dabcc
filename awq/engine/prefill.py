"""Prompts, packed end to end and run a chunk at a time, so that activations stay small however long they are."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy
import torch
from torch import Tensor

from awq.engine.cache import Cache
from awq.engine.decoder import Batch, Decoder

CHUNK_TOKENS = {"cuda": 2048, "cpu": 512}

Piece = tuple[int, int, int]  # a sequence, and the positions at which its part of a chunk starts and ends


def prefill(
    decoder: Decoder, cache: Cache, prompts: Sequence[Sequence[int]], cached: Sequence[int], chunk_tokens: int | None
) -> Tensor:
    """Fills the cache from position `cached[b]` of each prompt. Returns the head's input [B, hidden]."""
    lengths = [len(prompt) for prompt in prompts]
    chunks = split(cached, lengths, chunk_tokens or CHUNK_TOKENS[decoder.device.type])
    return torch.cat([_run(decoder, cache, prompts, chunk) for chunk in chunks])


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


def _run(decoder: Decoder, cache: Cache, prompts: Sequence[Sequence[int]], chunk: list[Piece]) -> Tensor:
    """The final hidden states of the prompts that end in this chunk."""
    counts = [end - start for _, start, end in chunk]
    bounds = [0, *accumulate(counts)]
    key_starts = [cache.starts[sequence] for sequence, _, _ in chunk]
    positions = numpy.concatenate([numpy.arange(start, end) for _, start, end in chunk])
    columns: list[Any] = [
        numpy.concatenate([prompts[sequence][start:end] for sequence, start, end in chunk]),
        [row - 1 for row, (sequence, _, end) in zip(bounds[1:], chunk, strict=True) if end == len(prompts[sequence])],
        positions,
        positions + numpy.repeat(key_starts, counts),
        bounds,
        key_starts,
        [end for _, _, end in chunk],
    ]
    joined = numpy.concatenate([numpy.asarray(column, dtype=numpy.int32) for column in columns])  # one copy for all
    tokens, last_rows, *indices = torch.from_numpy(joined).to(decoder.device).split([len(c) for c in columns])
    batch = Batch(indices[0], indices[1], indices[2], indices[3], indices[4], max(counts))
    return decoder.forward(decoder.embed(tokens), batch, cache, last_rows)
