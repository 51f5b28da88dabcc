"""The engine: from a request to a stream of tokens, within the model's context."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from awq.engine.balance import find_balances
from awq.engine.model import Decoder
from awq.engine.request import Request
from awq.engine.runner import Runner, make_cache
from awq.engine.weights import ModelWeights
from awq.errors import InputError
from awq.ops import kv


class Engine:
    """Runs one request at a time, inside `inference`, and keeps the cache and the recorded steps for the next.

    With `reuse_cache`, a single prompt skips the prefix that it shares with the last request's text.
    With `kv_bits`, the cache is quantized.
    """

    def __init__(self, weights: ModelWeights, reuse_cache: bool = False, kv_bits: int | None = None) -> None:
        self.decoder, self.kv_bits = Decoder(weights), kv_bits
        self._reuse_cache = reuse_cache
        self._runner: Runner | None = None

    def max_steps(self, request: Request) -> int:
        """The number of steps after which the request is complete, or all its sequences have filled the context."""
        longest, context = request.longest, self.decoder.architecture.context
        if longest >= context:
            raise InputError(f"The prompt has {longest} tokens, and the model's context holds {context}. Shorten it.")
        return min(request.max_new_tokens, context - min(map(len, request.prompts)))

    def stream(self, request: Request) -> Generator[list[int], None, None]:
        """Yields each step's tokens, one for each prompt, until it is closed or `max_steps` are done.

        Where the rotary frequencies change, the text so far is prefilled anew, as in transformers. The same happens
        where a sequence fills the context: that one leaves the batch, and repeats its last token.
        """
        context, count = self.decoder.architecture.context, self.max_steps(request)
        rows, latest = list(range(len(request.prompts))), [0] * len(request.prompts)
        while True:
            runner, steps = self._runner_for(request.longest), []
            headroom = min(context, runner.span + 1) - request.longest
            for tokens in runner.tokens(request, min(count, headroom), self._reuse_cache):
                steps.append(tokens)
                for row, token in zip(rows, tokens, strict=True):
                    latest[row] = token
                yield latest.copy()
            if (count := count - len(steps)) == 0:
                return
            request = request.continued(steps)
            rows = [row for row, prompt in zip(rows, request.prompts, strict=True) if len(prompt) < context]
            request = replace(request, prompts=[prompt for prompt in request.prompts if len(prompt) < context])
            del runner  # and its cache, before the next is made

    def logits(self, text: Sequence[int]) -> Tensor:
        """The logits [tokens, vocabulary] of a text that fits the context, with every position reading the cache."""
        return self._runner_for(len(text)).logits(text)

    def free_cache(self) -> None:
        self._runner = None

    def _runner_for(self, length: int) -> Runner:
        decoder = self.decoder
        span = decoder.weights.rotary.span(length)
        if self._runner is None or self._runner.span != span:
            self.free_cache()  # before the balances' sample takes a cache of its own
            balances = find_balances(decoder, span) if self.kv_bits else []
            self._runner = Runner(decoder, make_cache(decoder, span, self.kv_bits, balances), span)
        return self._runner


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
