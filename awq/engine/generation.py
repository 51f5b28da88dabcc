"""The engine: requests join and leave at any step, and each step adds to their answers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

from awq.engine.balance import find_balances
from awq.engine.model import Decoder
from awq.engine.pages import pages_for
from awq.engine.request import Load, Request, Update
from awq.engine.runner import CHUNK_TOKENS, Runner
from awq.engine.scheduler import Scheduler
from awq.engine.sequence import Constraint, TokenSequence
from awq.engine.speculate import MAX_DRAFT, TOKENS_A_READ, Drafter, DraftModel, PromptLookup
from awq.engine.step import Step
from awq.engine.weights import ModelWeights
from awq.errors import InputError
from awq.ops import kv
from awq.ops.kv_cache import PAGE_SLOTS

MAX_SEQUENCES = 256
RUNS_AHEAD_ON = ("cuda",)  # a CPU's pass has ended when it returns
# A cache of no fixed size:
MIN_PAGES = 16  # so that short calls all share one allocation, and the passes that were recorded on it
KEPT_PAGES = 64  # a larger one is given up when a call needs less than half of it
FIRST_HEADROOM = 1024  # new tokens that each sequence has room for at first; it doubles when they are used
FIRST_BATCH_HEADROOM = 8192  # but a large batch starts with no more than this


@dataclass(frozen=True)
class EngineOptions:
    kv_bits: int | None = None
    cache_tokens: int | None = None  # or it grows as needed
    max_sequences: int = MAX_SEQUENCES  # that run at once
    max_draft: int = MAX_DRAFT  # tokens; 0 for no speculation


class Engine:
    """It is used by one thread, inside `inference`. Drafts come from the `draft` model, or else from prompt lookup.

    On a GPU the host runs one step ahead: it queues the next pass, which takes its tokens from the device, before it
    waits for the last one's. Only drafts, which need those tokens, make it wait first.
    """

    def __init__(self, weights: ModelWeights, options: EngineOptions, draft: ModelWeights | None = None) -> None:
        self.decoder, self.options = Decoder(weights), options
        self.runs_ahead = weights.device.type in RUNS_AHEAD_ON and draft is None
        rows = options.max_sequences + TOKENS_A_READ["cuda"]
        self._latest = torch.zeros(rows, dtype=torch.int32, device=weights.device)
        balances = find_balances(self.decoder) if options.kv_bits else []
        self.runner = Runner(self.decoder, self._latest, options.kv_bits, balances)
        self._runners = [self.runner]
        self.drafter: Drafter = PromptLookup(self.decoder, options.max_draft)
        if draft is not None:
            self._runners.append(Runner(Decoder(draft.drafting_for(weights)), self._latest))
            self.drafter = DraftModel(self.decoder, self._runners[1], self._latest, options.max_draft)
        chunk_tokens = CHUNK_TOKENS[weights.device.type]
        self.scheduler = Scheduler(options.max_sequences, chunk_tokens, weights.rotary.span, self._grow)
        self.sequences: dict[int, TokenSequence] = {}  # by id, in the order of their arrival
        self._unread: Step | None = None
        self.context = self.decoder.architecture.context  # the longest text, in tokens
        if options.cache_tokens:
            self._resize(pages_for(options.cache_tokens))
            self.context = min(self.context, self.runner.cache.slots)

    @property
    def load(self) -> Load:
        scheduler, pool, drafter = self.scheduler, self.scheduler.pool, self.drafter
        queues, use = (len(scheduler.running), len(scheduler.waiting)), 1 - pool.free / max(pool.size, 1)
        return Load(*queues, use, scheduler.preemptions, drafter.drafted, drafter.accepted)

    def add(self, id: int, request: Request, constraint: Constraint | None = None) -> None:
        """The caller has checked that the prompt has tokens, and that they are the model's."""
        check_prompt_length(len(request.prompt), self.context)
        self.sequences[id] = TokenSequence(id, request, self.context, constraint)
        self.scheduler.waiting.append(self.sequences[id])

    def abort(self, *ids: int) -> None:
        """Ends those of the requests that haven't ended, with no further update."""
        for id in self.sequences.keys() & ids:
            self.scheduler.remove(self.sequences[id])
            del self.sequences[id]

    def step(self) -> list[Update]:
        """Call it while there are `sequences`. After an exception, call `reset`."""
        scheduler, drafter, updates = self.scheduler, self.drafter, []
        may_draft = drafter.max_draft > 0 and not (
            scheduler.waiting and len(scheduler.running) < scheduler.max_sequences
        )
        if self._unread and (self._unread.has_drafts or (may_draft and drafter.lengths(scheduler.running))):
            updates += self._read()
        drafts = drafter.drafts(scheduler.running, scheduler.reserve) if may_draft and not self._unread else {}
        # Attention takes them in this order, and the card would idle if a long text came last.
        pieces = sorted(scheduler.schedule(drafts), key=attrgetter("start"), reverse=True)
        step = Step(self.runner, pieces) if pieces else None
        updates += self._read()
        if step is not None:
            step.sample(self._latest)
            for runner in self._runners[1:]:
                runner.run(pieces, [0] * len(pieces))
        self._unread = step
        return updates if self.runs_ahead else updates + self._read()

    def suspect(self) -> int:
        """The request that a failed step is laid to: the latest to join, as the others ran before it did."""
        return (self.scheduler.running or [self.scheduler.waiting[0]])[-1].id

    def reset(self) -> None:
        """Forgets the cache's contents and any step that was running. The sequences go on from the tokens they have."""
        self._unread = None
        for sequence in self.sequences.values():
            sequence.unread = None
        self.scheduler.forget()
        self.scheduler.pool.grow_to(self.runner.cache.slots // PAGE_SLOTS)

    def warm_up(self) -> None:
        """Records every graph, and runs one long prompt, so that no request waits for either. The cache has a size."""
        if self.decoder.device.type == "cuda":
            for runner in self._runners:
                runner.record_graphs(len(self._latest))
            self.add(0, Request([0] * min(self.scheduler.chunk_tokens, self.context - 1), 1))
            while self.sequences:
                self.step()
            self.reset()

    def trim(self) -> None:
        """Gives up a cache that is much larger than the requests need, before any of them has run."""
        if self.scheduler.pool.size > max(2 * self._pages_wanted(), KEPT_PAGES):
            self._resize(0)

    def logits(self, text: Sequence[int], adapter: str | None = None) -> Tensor:
        """The logits [tokens, vocabulary] of a text that fits the context, with every position reading the cache."""
        self.reset()
        self._resize(max(pages_for(len(text)), self.scheduler.pool.size))
        return self.decoder.logits(self.runner.read(text, adapter))

    def _read(self) -> list[Update]:
        step, self._unread, updates = self._unread, None, []
        for piece, update in step.read() if step else ():
            if piece.samples > 1:
                self.drafter.learn(piece.sequence, piece.samples - 1, max(len(update.tokens) - 1, 0))
            if update.finish:
                self.abort(update.id)
            updates.append(update)
        return updates

    def _grow(self) -> None:
        if not self.options.cache_tokens:
            wanted = self._pages_wanted()
            self._resize(max(wanted + wanted // 16, MIN_PAGES, self.scheduler.pool.size))

    def _pages_wanted(self) -> int:
        first = min(FIRST_HEADROOM, FIRST_BATCH_HEADROOM // max(len(self.sequences), 1))
        headrooms = (
            (each, max(first, each.length - each.prompt_length, MAX_DRAFT)) for each in self.sequences.values()
        )
        return (
            sum(pages_for(min(each.length + more, each.limit)) for each, more in headrooms) + len(self.sequences) // 4
        )

    def _resize(self, pages: int) -> None:
        if pages == 0:
            self.scheduler.forget()
        if pages == 0 or pages != self.scheduler.pool.size:
            for runner in self._runners:
                runner.resize(pages)
            self.scheduler.pool.grow_to(pages)


def check_prompt_length(length: int, context: int) -> None:
    if length >= context:
        raise InputError(f"The prompt has {length} tokens, and the model's context holds {context}. Shorten it.")


def check_kv_bits(kv_bits: object) -> None:
    if kv_bits is not None and not (isinstance(kv_bits, int) and kv_bits in kv.BITS):
        raise InputError(f"kv_bits must be 8, 4, or None for a cache that isn't quantized, not {kv_bits!r}.")


@contextmanager
def inference(device: torch.device) -> Iterator[None]:
    """The modes that the engine runs in. Its tensors outlive a call, so they ignore the caller's modes and stream."""
    is_cuda = device.type == "cuda"
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cuda" if is_cuda else "cpu", enabled=False),
        torch.cuda.device(device.index if is_cuda else -1),
    ):
        try:
            yield
        finally:
            if is_cuda:  # steps may have run ahead
                torch.cuda.current_stream().synchronize()
