"""Prefill and decode steps. The runner keeps the cache and the recorded steps between requests."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy
import torch
from torch import Tensor

from awq.engine.cache import KVCache
from awq.engine.graph import Graph
from awq.engine.model import Decoder, ForwardBatch, Observer
from awq.engine.request import Request
from awq.engine.sampler import Sampler, SamplingParams
from awq.errors import AWQError
from awq.ops.dispatch import warn_once
from awq.ops.tape import Tape

CHUNK_TOKENS = {"cuda": 2048, "cpu": 512}  # in one prefill pass
FIRST_HEADROOM = 1024  # new tokens that each sequence has slots for at first; it doubles when they are used
FIRST_BATCH_HEADROOM = 8192  # but a large batch starts with no more than this
MAX_STEPS_KEPT = 6  # one for each batch size and way of sampling, the latest used
STEPS_AHEAD = 2  # queued on the GPU while the host looks at a token

Piece = tuple[int, int, int]  # a sequence, and the positions at which its part of a chunk starts and ends


class Step:
    """A decode step: one token for each sequence. All that it reads and writes is in tensors that never move."""

    def __init__(self, decoder: Decoder, cache: KVCache, sampler: Sampler, sequences: int) -> None:
        self._decoder, self._cache, self._sampler = decoder, cache, sampler
        device = decoder.device
        self.tokens = torch.zeros(sequences, 1, dtype=torch.int64, device=device)  # its input, then its output
        self._flat_tokens = self.tokens.view(-1)
        self._hidden = torch.empty(sequences, decoder.architecture.hidden_size, dtype=decoder.dtype, device=device)
        self._indices = torch.zeros(4, sequences, dtype=torch.int32, device=device)
        self._counters = self._indices[:3]  # those that go up by one with each step
        positions, slots, key_lengths, key_starts = self._indices
        query_starts = torch.arange(sequences + 1, dtype=torch.int32, device=device)
        self._batch = ForwardBatch(
            query_starts[:-1], positions, slots, query_starts, key_starts, key_lengths, max_queries=1
        )

    def run(self, lengths: Sequence[int], count: int) -> Iterator[list[int]]:
        """Yields the tokens of `count` steps, which follow `lengths` cached ones. It may be abandoned at any step."""
        self._seek(lengths)
        for _ in range(count):
            self._sampler.advance()
            self._compute()
            yield self._flat_tokens.tolist()

    def _seek(self, lengths: Sequence[int]) -> None:
        starts = self._cache.starts
        slots = [start + length for start, length in zip(starts, lengths, strict=True)]
        indices = [lengths, slots, [length + 1 for length in lengths], starts]
        self._indices.copy_(torch.tensor(indices, dtype=torch.int32, device="cpu"))

    def _compute(self) -> None:
        self._decoder.embed(self._flat_tokens, out=self._hidden)
        self._sampler.choose(self._decoder.logits(self._forward(), self._sampler.top), out=self.tokens)
        self._counters.add_(1)

    def _forward(self) -> Tensor:
        return self._decoder.forward(self._hidden, self._batch, self._cache)


class TapeStep(Step):
    """The CPU's decode step, whose layers are recorded on a tape and replayed in one call from Python."""

    def _forward(self) -> Tensor:
        tape, hidden = self._cache.recordings.get(self, (None, None))
        if tape is None:
            tape = Tape()
            with tape.recording():
                hidden = super()._forward()
            self._cache.recordings[self] = tape, hidden
            if tape.gap:
                warn_once(f"Decoding calls each kernel from Python, which is slower than replaying a tape. {tape.gap}")
        elif tape.gap:
            return super()._forward()
        else:
            tape.replay()
        return hidden


class GraphStep(Step):
    """The GPU's decode step, which is one CUDA graph. The host reads its tokens a few steps behind."""

    def __init__(self, decoder: Decoder, cache: KVCache, sampler: Sampler, sequences: int) -> None:
        super().__init__(decoder, cache, sampler, sequences)
        self._host_buffers = [
            (torch.empty(sequences, dtype=torch.int64, device="cpu", pin_memory=True), torch.cuda.Event())
            for _ in range(STEPS_AHEAD + 1)
        ]

    def run(self, lengths: Sequence[int], count: int) -> Iterator[list[int]]:
        self._seek(lengths)
        queued: deque[tuple[Tensor, torch.cuda.Event]] = deque()
        stream = torch.cuda.current_stream()
        for index in range(count):
            self._sampler.advance()
            if (graph := self._cache.recordings.get(self)) is None:
                self._cache.recordings[self] = Graph(self._compute, self._decoder.device)
            else:
                graph.replay(self._compute)
            tokens, arrived = buffer = self._host_buffers[index % len(self._host_buffers)]
            tokens.copy_(self._flat_tokens, non_blocking=True)
            arrived.record(stream)
            queued.append(buffer)
            while len(queued) > min(STEPS_AHEAD, count - 1 - index):
                tokens, arrived = queued.popleft()
                arrived.synchronize()
                yield tokens.tolist()


def make_step(decoder: Decoder, cache: KVCache, sampler: Sampler, sequences: int) -> Step:
    kind = GraphStep if decoder.device.type == "cuda" else TapeStep
    return kind(decoder, cache, sampler, sequences)


class Runner:
    """Runs sequences that share the rotary frequencies of the first `span` positions."""

    def __init__(self, decoder: Decoder, cache: KVCache, span: int) -> None:
        self._decoder, self.cache, self.span = decoder, cache, span
        self._steps: dict[tuple[int, SamplingParams], tuple[Step, Sampler]] = {}
        self._cached_tokens: list[int] = []  # tokens whose keys and values are surely at the start of the cache

    def tokens(self, request: Request, count: int, reuse: bool) -> Generator[list[int], None, None]:
        """Yields `count` steps' tokens, one for each prompt. A sequence that has stopped goes on, to be ignored.

        With `reuse`, a single prompt skips the prefix that it shares with the last call's text.
        """
        prompts, decoder = request.prompts, self._decoder
        is_single = len(prompts) == 1
        shared = _common_prefix_length(self._cached_tokens, prompts[0][:-1]) if reuse and is_single else 0
        cached, lengths = [shared] * len(prompts), [len(prompt) for prompt in prompts]
        self._cached_tokens = []

        wanted = max(1, min(FIRST_HEADROOM, FIRST_BATCH_HEADROOM // len(prompts)))
        headroom = self.cache.allocate(lengths, min(wanted, count - 1), cached)
        step, sampler = self._step(request)
        sampler.reset(prompts)
        if request.min_new_tokens == 0:
            sampler.allow_stopping()
        logits = decoder.logits(prefill(decoder, self.cache, prompts, cached, request.chunk_tokens), sampler.top)
        largest = logits.amax()
        sampler.advance()
        sampler.choose(logits, out=step.tokens)
        if not largest.isfinite():
            raise AWQError(f"The model's logits aren't finite in {decoder.dtype}. Load it in bfloat16 or float32.")
        self._cached_tokens = text = list(prompts[0])
        latest = step.tokens.view(-1).tolist()
        yield latest

        made = 1
        while made < count:  # in stretches, at whose ends no step is in flight
            if headroom == 0:
                wanted, self._cached_tokens = max(wanted, made), []
                headroom = self.cache.allocate(lengths, min(wanted, count - made), lengths)
                self._cached_tokens = text
            if made == request.min_new_tokens:
                sampler.allow_stopping()
            stretch = min(headroom, (request.min_new_tokens if made < request.min_new_tokens < count else count) - made)
            for tokens in step.run(lengths, stretch):
                text.append(latest[0])
                yield (latest := tokens)
            made, headroom, lengths = made + stretch, headroom - stretch, [length + stretch for length in lengths]

    def logits(self, text: Sequence[int]) -> Tensor:
        """The text's logits at every position."""
        self._cached_tokens = []
        return self._decoder.logits(prefill_text(self._decoder, self.cache, text))

    def _step(self, request: Request) -> tuple[Step, Sampler]:
        decoder, sequences = self._decoder, len(request.prompts)
        key = (sequences, request.sampling)
        if (entry := self._steps.pop(key, None)) is None:
            vocabulary = decoder.architecture.vocabulary
            sampler = Sampler(request.sampling, sequences, vocabulary, decoder.logit_dtype, decoder.device)
            entry = make_step(decoder, self.cache, sampler, sequences), sampler
        self._steps[key] = entry
        if len(self._steps) > MAX_STEPS_KEPT:
            del self._steps[next(iter(self._steps))]
        return entry


def make_cache(
    decoder: Decoder, span: int, kv_bits: int | None = None, balances: Sequence[tuple[Tensor, Tensor]] = ()
) -> KVCache:
    """An empty cache for texts of up to `span` tokens."""

    def make_tables(slots: int) -> dict[str, Tensor]:
        return decoder.rotary_tables(torch.arange(min(slots, span), device=decoder.device))

    return KVCache(decoder.layout(kv_bits), decoder.device, make_tables, balances)


def prefill(
    decoder: Decoder, cache: KVCache, prompts: Sequence[Sequence[int]], cached: Sequence[int], chunk_tokens: int | None
) -> Tensor:
    """Fills the cache from position `cached[b]` of each prompt. Returns the head's input [B, hidden].

    The prompts are packed end to end and run a chunk at a time, so activations stay small however long they are.
    """
    lengths = [len(prompt) for prompt in prompts]
    chunks = split_chunks(cached, lengths, chunk_tokens or CHUNK_TOKENS[decoder.device.type])
    packed = (_pack(decoder, cache, prompts, chunk) for chunk in chunks)
    return torch.cat([decoder.forward(embedded, batch, cache, last_rows) for embedded, batch, last_rows in packed])


def prefill_text(decoder: Decoder, cache: KVCache, text: Sequence[int], observer: Observer | None = None) -> Tensor:
    """Fills the cache with one text. Returns the head's input at every position."""
    cache.allocate([len(text)], 0, [0])
    chunks = split_chunks([0], [len(text)], CHUNK_TOKENS[decoder.device.type])
    packed = (_pack(decoder, cache, [text], chunk) for chunk in chunks)
    return torch.cat([decoder.forward(embedded, batch, cache, observer=observer) for embedded, batch, _ in packed])


def split_chunks(starts: Sequence[int], ends: Sequence[int], limit: int) -> Iterator[list[Piece]]:
    """Cuts each sequence's positions from `starts[b]` to `ends[b]` into chunks of at most `limit` tokens."""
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
    decoder: Decoder, cache: KVCache, prompts: Sequence[Sequence[int]], chunk: list[Piece]
) -> tuple[Tensor, ForwardBatch, Tensor]:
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
    batch = ForwardBatch(indices[0], indices[1], indices[2], indices[3], indices[4], indices[5], max(counts))
    return decoder.embed(tokens), batch, last_rows


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
