"""transformers' `generate`, on the engine where that gives the same result, and on transformers' loop where not."""

import os
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from awq.engine.decoder import Decoder
from awq.engine.families import UnsupportedError, family_of, fingerprint
from awq.engine.request import Request, read_request
from awq.engine.runner import Runner
from awq.errors import AWQError, InputError, is_out_of_memory
from awq.hf.text.tokens import check_vocabulary
from awq.ops import kv
from awq.support.messages import get_logger

logger = get_logger(__name__)


class OutOfMemoryError(AWQError, torch.cuda.OutOfMemoryError):
    """Handlers of torch's error catch this one too."""


class Engine:
    """Follows a transformers model through later changes to it. Calls from several threads take turns.

    With `reuse_cache`, a single prompt skips the beginning that it shares with the last call's text.
    With `kv_bits`, what would go to transformers' loop is an error, since that loop's cache isn't quantized.
    """

    def __init__(self, model: Any, reuse_cache: bool = False, kv_bits: int | None = None) -> None:
        check_kv_bits(kv_bits)
        self.model, self._reuse_cache, self.kv_bits = model, reuse_cache, kv_bits
        self._lock = threading.RLock()
        self._is_running = False
        self._said: set[str] = set()
        self._fingerprint: list[object] = []
        self._decoder: Decoder | None = None
        self._runner: Runner | None = None
        _engines.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.model, self._reuse_cache, self.kv_bits)  # a copy records its own steps

    def prepare(self) -> None:
        """Joins the layers now, which the first call would otherwise do."""
        with self._lock, _inference(self.model.device):
            try:
                self._current_decoder()
            except UnsupportedError as reason:
                if self.kv_bits:
                    raise _needs_engine(reason) from None

    def release(self) -> None:
        """Frees the cache and lets go of the weights, until the next call."""
        with self._lock:
            self._decoder = self._runner = None

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with ending_on_error(kwargs.get("streamer")):
            return self._route(args, kwargs)

    def logits(self, text: Sequence[int]) -> Tensor:
        """[tokens, vocabulary], with every position reading the cache. For a prepared model, and a text that fits."""
        with self._lock, _inference(self.model.device):
            decoder = self._current_decoder()
            try:
                decoder.rotary.check(len(text))
            except UnsupportedError as reason:
                raise _needs_engine(reason) from None
            decoder.refresh()
            return self._runner_for(decoder, len(text)).logits(text)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            try:
                if self._is_running:
                    raise UnsupportedError("it was called from within another call")
                with _inference(self.model.device):
                    decoder = self._current_decoder()
                    request = read_request(self.model, args, kwargs)
                    decoder.rotary.check(request.longest + request.max_new_tokens)
            except UnsupportedError as reason:
                if self.kv_bits:
                    raise _needs_engine(reason) from None
                self.say_once(f"`generate` runs in transformers' slower loop: {reason}.")
            else:
                return self._generate(decoder, request)
        return self.model.generate(*args, **kwargs)

    def _runner_for(self, decoder: Decoder, length: int) -> Runner:
        span = decoder.rotary.span(length)
        if self._runner is None or self._runner.span != span:
            self._runner = None  # its cache goes before a new runner's sample is run
            self._runner = Runner(decoder, span, self.kv_bits)
        return self._runner

    def _current_decoder(self) -> Decoder:
        if self._decoder is None or fingerprint(self.model) != self._fingerprint:
            self.release()
            decoder = Decoder(self.model, family_of(self.model))
            if self.kv_bits and (size := decoder.key_shape[1]) not in kv.HEAD_SIZES:
                raise UnsupportedError(f"its kernels take heads of 32 to 256 in steps of 32, not {size}")
            self._decoder, self._fingerprint = decoder, fingerprint(self.model)
        return self._decoder

    def _generate(self, decoder: Decoder, request: Request) -> Tensor:
        longest, context = request.longest, decoder.rotary.context
        if longest >= context:
            raise InputError(f"The prompt has {longest} tokens, and the model's context holds {context}. Shorten it.")
        check_vocabulary(self.model, [pick(prompt) for prompt in request.prompts for pick in (min, max)])
        count = min(request.max_new_tokens, context - min(map(len, request.prompts)))
        if request.streamer is not None:
            request.streamer.put(request.input_ids.cpu())
        try:
            self._is_running = True
            steps, was_cut = self._run(decoder, request, count)
        finally:
            self._is_running = False
        if was_cut:
            logger.warning("The text has filled the model's context of %d tokens, and ends there.", context)
        new = torch.tensor(steps, dtype=torch.int64, device=request.input_ids.device)
        if request.streamer is not None:
            request.streamer.end()
        return torch.cat([request.input_ids, new.T], dim=1)

    def _run(self, decoder: Decoder, request: Request, count: int) -> tuple[list[list[int]], bool]:
        try:
            with _inference(decoder.device), closing(self._tokens(decoder, request, count)) as tokens:
                decoder.refresh()
                return _until_stopped(tokens, request, decoder.rotary.context)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        self._runner = None  # outside the handler, whose traceback would keep the cache alive
        slot_bytes = decoder.layout(self.kv_bits).bytes_per_slot
        prompts = sum(map(len, request.prompts))
        total = prompts + count * len(request.prompts)
        could_quantize = not self.kv_bits and decoder.key_shape[1] in kv.HEAD_SIZES
        raise OutOfMemoryError(
            f"Generation ran out of memory on {decoder.device}. The cache takes {prompts * slot_bytes / 1e9:.2f} GB "
            f"for the prompts, and up to {total * slot_bytes / 1e9:.2f} GB with the answers. "
            "Use fewer or shorter prompts, or a lower max_new_tokens."
            + (" kv_bits=8 (--kv-bits 8) makes the cache smaller." if could_quantize else "")
        )

    def _tokens(self, decoder: Decoder, request: Request, count: int) -> Generator[list[int], None, None]:
        """Where the rotary frequencies change, the text so far becomes a new prompt, as it does in transformers.

        So it does where a sequence fills the context. That one leaves the batch, and repeats its last token.
        """
        context, rows, latest = decoder.rotary.context, list(range(len(request.prompts))), [0] * len(request.prompts)
        while True:
            runner, steps = self._runner_for(decoder, request.longest), []
            room = min(context, runner.span + 1) - request.longest
            for tokens in runner.tokens(request, min(count, room), self._reuse_cache):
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


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    """A call that another thread was making will never end in the child, so its lock and its cache are given up."""
    for engine in _engines:
        if engine._lock.acquire(blocking=False):
            engine._lock.release()
        else:
            engine._lock, engine._is_running = threading.RLock(), False
            engine.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def ending_on_error(streamer: Any) -> Iterator[None]:
    """Or a reader in another thread would wait for ever."""
    try:
        yield
    except BaseException:
        if streamer is not None:
            streamer.end()
        raise


def check_kv_bits(kv_bits: object) -> None:
    if kv_bits is not None and not (isinstance(kv_bits, int) and kv_bits in kv.BITS):
        raise InputError(f"kv_bits must be 8, 4, or None for a cache that isn't quantized, not {kv_bits!r}.")


def _needs_engine(reason: UnsupportedError) -> InputError:
    return InputError(f"A quantized cache needs awq's engine, but {reason}. Leave out kv_bits (--kv-bits).")


def _until_stopped(stream: Iterable[list[int]], request: Request, context: int) -> tuple[list[list[int]], bool]:
    """Each step's tokens, with padding after a sequence's end, and whether the context cut one short."""
    steps, text = [], request.input_ids
    stopped: set[int] = set()
    full: set[int] = set()  # the rows that the context stopped
    first_full = context - request.longest  # after so many steps
    for chosen in stream:
        tokens = chosen
        if stopped and request.pad_token is not None:
            tokens = [request.pad_token if row in stopped else token for row, token in enumerate(chosen)]
        elif full:
            tokens = [request.filler if row in full else token for row, token in enumerate(chosen)]
        steps.append(tokens)
        if request.streamer is not None:
            request.streamer.put(torch.tensor(tokens, device="cpu"))
        if not request.stop_tokens.isdisjoint(tokens):
            stopped.update(row for row, token in enumerate(tokens) if token in request.stop_tokens)
        if request.stopping_criteria:
            text = torch.cat([text, torch.tensor(tokens, device=text.device)[:, None]], dim=1)
            for criterion in request.stopping_criteria:
                verdicts = torch.as_tensor(criterion(text, None)).expand(len(tokens)).tolist()
                stopped.update(row for row, verdict in enumerate(verdicts) if verdict)
        if first_full <= len(steps) < request.max_new_tokens:
            full |= {row for row, prompt in enumerate(request.prompts) if len(prompt) + len(steps) == context} - stopped
            stopped |= full
        if len(stopped) == len(tokens):
            break
    return steps, bool(full)


@contextmanager
def _inference(device: torch.device) -> Iterator[None]:
    """Tensors made here outlive the call, so they mustn't depend on the caller's modes or stream."""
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
