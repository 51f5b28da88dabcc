"""The decode step: one token for each sequence, recorded once and then replayed."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from awq.engine.cache import Cache
from awq.engine.decoder import Batch, Decoder
from awq.engine.graph import Graph
from awq.engine.sampling import Sampler
from awq.ops.dispatch import warn_once
from awq.ops.tape import Tape

STEPS_AHEAD = 2  # queued on the GPU while the host looks at a token


class Step:
    """Holds all that a step reads and writes, apart from the cache, in tensors that never move."""

    def __init__(self, decoder: Decoder, cache: Cache, sampler: Sampler, sequences: int) -> None:
        self._decoder, self._cache, self._sampler = decoder, cache, sampler
        device = decoder.device
        self.tokens = torch.zeros(sequences, 1, dtype=torch.int64, device=device)  # its input, then its output
        self._flat_tokens = self.tokens.view(-1)
        self._hidden = torch.empty(sequences, decoder.hidden_size, dtype=decoder.dtype, device=device)
        self._indices = torch.zeros(4, sequences, dtype=torch.int32, device=device)
        self._counters = self._indices[:3]  # those that go up by one with each step
        positions, slots, key_lengths, key_starts = self._indices
        query_starts = torch.arange(sequences + 1, dtype=torch.int32, device=device)
        self._batch = Batch(query_starts[:-1], positions, slots, query_starts, key_starts, key_lengths, max_queries=1)

    def seek(self, lengths: Sequence[int]) -> None:
        """The next step's tokens follow this many cached ones."""
        starts = self._cache.starts
        slots = [start + length for start, length in zip(starts, lengths, strict=True)]
        indices = [lengths, slots, [length + 1 for length in lengths], starts]
        self._indices.copy_(torch.tensor(indices, dtype=torch.int32, device="cpu"))

    def run(self, count: int) -> Iterator[list[int]]:
        """The tokens of `count` steps. It may be abandoned at any of them."""
        for _ in range(count):
            self._sampler.draw()
            self._compute()
            yield self._flat_tokens.tolist()

    def _compute(self) -> None:
        self._decoder.embed(self._flat_tokens, out=self._hidden)
        self._sampler.choose(self._decoder.logits(self._forward(), self._sampler.top), out=self.tokens)
        self._counters.add_(1)

    def _forward(self) -> Tensor:
        return self._decoder.forward(self._hidden, self._batch, self._cache)


class TapeStep(Step):
    """On a CPU, the layers are one call from Python."""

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
    """On a GPU, the whole step is one CUDA graph, and the host reads its tokens a few steps behind."""

    def __init__(self, decoder: Decoder, cache: Cache, sampler: Sampler, sequences: int) -> None:
        super().__init__(decoder, cache, sampler, sequences)
        self._mailboxes = [
            (torch.empty(sequences, dtype=torch.int64, device="cpu", pin_memory=True), torch.cuda.Event())
            for _ in range(STEPS_AHEAD + 1)
        ]

    def run(self, count: int) -> Iterator[list[int]]:
        queued: deque[tuple[Tensor, torch.cuda.Event]] = deque()
        stream = torch.cuda.current_stream()
        for index in range(count):
            self._sampler.draw()
            if (graph := self._cache.recordings.get(self)) is None:
                self._cache.recordings[self] = Graph(self._compute, self._decoder.device)
            else:
                graph.replay(self._compute)
            tokens, arrived = mailbox = self._mailboxes[index % len(self._mailboxes)]
            tokens.copy_(self._flat_tokens, non_blocking=True)
            arrived.record(stream)
            queued.append(mailbox)
            while len(queued) > min(STEPS_AHEAD, count - 1 - index):
                tokens, arrived = queued.popleft()
                arrived.synchronize()
                yield tokens.tolist()


def make_step(decoder: Decoder, cache: Cache, sampler: Sampler, sequences: int) -> Step:
    kind = GraphStep if decoder.device.type == "cuda" else TapeStep
    return kind(decoder, cache, sampler, sequences)
