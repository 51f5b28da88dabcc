"""Which tokens of which sequences each step runs. It knows pages and lengths, and nothing of tensors.

Sequences are served in the order of their arrival. When pages run out, the latest gives up its own and waits. Its full
pages stay until they are needed, so it often resumes with little to compute again.
"""

from collections import deque
from collections.abc import Callable, Mapping

from awq.engine.pages import PagePool, page_key, pages_for
from awq.engine.sequence import Piece, TokenSequence
from awq.ops.kv_cache import PAGE_SLOTS

HEADROOM = 4  # a sequence joins only if a page then remains for every so many that run, or it would soon have to leave


class Scheduler:
    """`span_of(length)` is `Rotary.span`. `grow()` may add pages to the pool when it runs short."""

    def __init__(
        self, max_sequences: int, chunk_tokens: int, span_of: Callable[[int], int], grow: Callable[[], None]
    ) -> None:
        self.max_sequences = max_sequences
        self.chunk_tokens = chunk_tokens  # in one step
        self._span_of, self._grow = span_of, grow
        self.pool = PagePool()
        self.waiting: deque[TokenSequence] = deque()
        self.running: list[TokenSequence] = []
        self.preemptions = 0

    def remove(self, sequence: TokenSequence) -> None:
        sequence.is_done = True
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._release(sequence)

    def forget(self) -> None:
        """Takes the cache to be empty. The running sequences start again from their tokens."""
        while self.running:
            self._preempt(self.running[-1])
        self.pool = PagePool()

    def schedule(self, drafts: Mapping[TokenSequence, list[int]]) -> list[Piece]:
        """The next step, which the caller must run. `drafts` are guesses at what follows, for which it `reserve`d."""
        pieces: list[Piece] = []
        # The kernels' tiles suit a whole chunk, so those that decode count towards it, up to half.
        decoding = sum(sequence.cached + 1 >= sequence.length for sequence in self.running)
        budget, preemptions = self.chunk_tokens - min(decoding, self.chunk_tokens // 2), self.preemptions
        for sequence in self.running.copy():
            length = sequence.length
            if not sequence.pages or length >= sequence.limit:  # it was just preempted, or its last token is unread
                continue
            if length > sequence.span:  # all its keys are turned anew, as in transformers
                self._preempt(sequence)
                continue
            count = length - sequence.cached
            if count > 1:
                budget -= (count := min(count, budget))
            while sequence.pages and not self.reserve(sequence, length):
                self._preempt(self.running[-1])
            if count and sequence.pages:
                pieces.append(self._piece(sequence, count, drafts.get(sequence, [])))
        # One that was preempted in this step may still have a token to be read.
        while self.waiting and budget and preemptions == self.preemptions and self._admit(self.waiting[0]):
            self.running.append(sequence := self.waiting.popleft())
            budget -= (count := min(sequence.length - sequence.cached, budget))
            pieces.append(self._piece(sequence, count, []))
        return pieces

    def reserve(self, sequence: TokenSequence, length: int, spare: int = 0) -> bool:
        """Gives the sequence pages for so many tokens, if `spare` more then remain."""
        if (needed := pages_for(length) - len(sequence.pages)) <= 0:
            return True
        if self.pool.free < needed + spare:
            self._grow()
        if self.pool.free < needed + spare:
            return False
        sequence.pages.extend(self.pool.take() for _ in range(needed))
        return True

    def _admit(self, sequence: TokenSequence) -> bool:
        if len(self.running) >= self.max_sequences:
            return False
        sequence.span = self._span_of(sequence.length)
        while sequence.cached + PAGE_SLOTS <= sequence.reusable:
            if (page := self.pool.share(key := self._next_key(sequence))) is None:
                break
            sequence.pages.append(page)
            sequence.page_keys.append(key)
            sequence.cached += PAGE_SLOTS
        if not self.reserve(sequence, sequence.length, -(-len(self.running) // HEADROOM)):
            self._release(sequence)
            return False
        if sequence.reused is None:
            sequence.reused = sequence.cached
        return True

    def _piece(self, sequence: TokenSequence, count: int, draft: list[int]) -> Piece:
        start = sequence.cached
        sequence.cached += count
        tokens = sequence.tokens[start : start + count] if sequence.unread is None else [~sequence.unread]
        self._publish(
            sequence
        )  # each layer writes all of a step's keys before it reads any, so this step can share them
        return Piece(sequence, start, tokens + draft, (sequence.cached == sequence.length) + len(draft))

    def _publish(self, sequence: TokenSequence) -> None:
        while (len(sequence.page_keys) + 1) * PAGE_SLOTS <= min(sequence.cached, len(sequence.tokens)):
            key = self._next_key(sequence)
            self.pool.publish(sequence.pages[len(sequence.page_keys)], key)
            sequence.page_keys.append(key)

    def _next_key(self, sequence: TokenSequence) -> bytes:
        keys, start = sequence.page_keys, len(sequence.page_keys) * PAGE_SLOTS
        before = keys[-1] if keys else repr((sequence.request.adapter, sequence.span)).encode()
        return page_key(before, sequence.tokens[start : start + PAGE_SLOTS])

    def _preempt(self, sequence: TokenSequence) -> None:
        self.preemptions += 1
        self.running.remove(sequence)
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: TokenSequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.pages)
        del sequence.pages[:], sequence.page_keys[:]
        sequence.cached = 0
