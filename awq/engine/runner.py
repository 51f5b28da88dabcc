"""From prompts to a stream of tokens. It keeps the cache and the recorded steps between calls."""

from collections.abc import Generator, Sequence
from functools import partial

from torch import Tensor

from awq.engine.balance import find_balances
from awq.engine.cache import Cache
from awq.engine.decoder import Decoder
from awq.engine.prefill import prefill, read
from awq.engine.request import Request
from awq.engine.sampling import Sampler, Sampling
from awq.engine.step import Step, make_step
from awq.errors import AWQError

FIRST_ROOM = 1024  # new tokens that each sequence has slots for at first; it doubles when they are used
FIRST_ROOM_IN_ALL = 8192  # but a large batch starts with no more than this
MAX_STEPS_KEPT = 6  # one for each batch size and way of sampling, the latest used


class Runner:
    """Serves sequences that share the frequencies of the first `span` positions."""

    def __init__(self, decoder: Decoder, span: int, kv_bits: int | None = None) -> None:
        self.span = span
        self._decoder = decoder
        balances = find_balances(decoder, span) if kv_bits else []
        self.cache = Cache(decoder.layout(kv_bits), decoder.device, partial(decoder.tables, span), balances)
        self._steps: dict[tuple[int, Sampling], tuple[Step, Sampler]] = {}
        self._held: list[int] = []  # tokens whose keys and values are surely at the start of the cache

    def tokens(self, request: Request, count: int, reuse: bool) -> Generator[list[int], None, None]:
        """Up to `count` steps' tokens, one for each prompt. A sequence that has stopped goes on, to be ignored.

        With `reuse`, a single prompt skips the beginning that it shares with the last call's text.
        """
        prompts, decoder = request.prompts, self._decoder
        is_single = len(prompts) == 1
        shared = _shared_length(self._held, prompts[0][:-1]) if reuse and is_single else 0
        cached, lengths = [shared] * len(prompts), [len(prompt) for prompt in prompts]
        self._held = []

        wanted = max(1, min(FIRST_ROOM, FIRST_ROOM_IN_ALL // len(prompts)))
        room = self.cache.arrange(lengths, min(wanted, count - 1), cached)
        step, sampler = self._step(request)
        sampler.start(prompts)
        if request.min_new_tokens == 0:
            sampler.allow_stopping()
        logits = decoder.logits(prefill(decoder, self.cache, prompts, cached, request.chunk_tokens), sampler.top)
        largest = logits.amax()
        sampler.draw()
        sampler.choose(logits, out=step.tokens)
        if not largest.isfinite():
            raise AWQError(f"The model's logits aren't finite in {decoder.dtype}. Load it in bfloat16 or float32.")
        self._held = held = list(prompts[0])
        latest = step.tokens.view(-1).tolist()
        yield latest

        made = 1
        while made < count:  # in stretches, at whose ends no step is in flight
            if room == 0:
                wanted, self._held = max(wanted, made), []
                room = self.cache.arrange(lengths, min(wanted, count - made), lengths)
                self._held = held
            if made == request.min_new_tokens:
                sampler.allow_stopping()
            stretch = min(room, (request.min_new_tokens if made < request.min_new_tokens < count else count) - made)
            step.seek(lengths)
            for tokens in step.run(stretch):
                held.append(latest[0])
                yield (latest := tokens)
            made, room, lengths = made + stretch, room - stretch, [length + stretch for length in lengths]

    def logits(self, text: Sequence[int]) -> Tensor:
        """At every position."""
        self._held = []
        return self._decoder.logits(read(self._decoder, self.cache, text))

    def _step(self, request: Request) -> tuple[Step, Sampler]:
        decoder, sequences = self._decoder, len(request.prompts)
        key = (sequences, request.sampling)
        if (entry := self._steps.pop(key, None)) is None:
            sampler = Sampler(request.sampling, sequences, decoder.vocabulary, decoder.logit_dtype, decoder.device)
            entry = make_step(decoder, self.cache, sampler, sequences), sampler
        self._steps[key] = entry
        if len(self._steps) > MAX_STEPS_KEPT:
            del self._steps[next(iter(self._steps))]
        return entry


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
