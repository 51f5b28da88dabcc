"""transformers' `generate`, on the engine where that gives the same result, and on transformers' loop where not."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from awq.engine.generation import Engine, check_kv_bits, inference
from awq.engine.mirror.arguments import GenerateCall, read_call
from awq.engine.mirror.checks import UnsupportedError
from awq.engine.mirror.snapshot import Snapshot
from awq.engine.request import Request
from awq.errors import AWQError, InputError, is_out_of_memory
from awq.hf.text.tokens import check_vocabulary
from awq.ops import kv
from awq.support.messages import get_logger

logger = get_logger(__name__)


class OutOfMemoryError(AWQError, torch.cuda.OutOfMemoryError):
    """Generation ran out of memory. Handlers of torch's error catch this one too."""


class MirroredEngine:
    """An engine that follows a transformers model through later changes to it. Calls from several threads take turns.

    `reuse_cache` and `kv_bits` are `Engine`'s. With `kv_bits`, what would go to transformers' loop is an error, since
    that loop's cache isn't quantized. The model is read, and its layers fused, at once, or if `lazy` by the first call.
    """

    def __init__(self, model: Any, reuse_cache: bool = False, kv_bits: int | None = None, lazy: bool = False) -> None:
        check_kv_bits(kv_bits)
        self.model, self._reuse_cache, self.kv_bits = model, reuse_cache, kv_bits
        self._lock = threading.RLock()
        self._is_running = False
        self._warnings: set[str] = set()
        self._loaded: tuple[Snapshot, Engine] | None = None
        _engines.add(self)
        if not lazy:
            try:
                with inference(model.device):
                    self._current()
            except UnsupportedError as reason:
                if kv_bits:
                    raise _needs_engine(reason) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return MirroredEngine, (self.model, self._reuse_cache, self.kv_bits, True)  # a copy records its own steps

    def release(self) -> None:
        """Frees the cache and lets go of the weights, until the next call."""
        with self._lock:
            self._loaded = None

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, with the same arguments."""
        with ending_on_error(kwargs.get("streamer")):
            with self._lock:
                try:
                    snapshot, engine, call = self._accept(args, kwargs)
                except UnsupportedError as reason:
                    if self.kv_bits:
                        raise _needs_engine(reason) from None
                    self.warn_once(f"`generate` runs in transformers' slower loop: {reason}.")
                else:
                    return self._generate(snapshot, engine, call)
            return self.model.generate(*args, **kwargs)

    def logits(self, text: Sequence[int]) -> Tensor:
        """The logits [tokens, vocabulary] of a text that fits the context, with every position reading the cache."""
        with self._lock, inference(self.model.device):
            try:
                snapshot, engine = self._current()
                snapshot.check_length(len(text))
            except UnsupportedError as reason:
                raise _needs_engine(reason) from None
            snapshot.refresh()
            return engine.logits(text)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)

    def _current(self) -> tuple[Snapshot, Engine]:
        """The model's snapshot and the engine on it, made anew if the model has changed."""
        if self._loaded is None or not self._loaded[0].matches(self.model):
            self.release()
            snapshot = Snapshot(self.model)
            if self.kv_bits and (size := snapshot.weights.architecture.head_size) not in kv.HEAD_SIZES:
                raise UnsupportedError(f"its kernels take heads of 32 to 256 in steps of 32, not {size}")
            self._loaded = snapshot, Engine(snapshot.weights, self._reuse_cache, self.kv_bits)
        return self._loaded

    def _accept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Snapshot, Engine, GenerateCall]:
        """Raises UnsupportedError unless the engine can run this call of the model as it now is."""
        if self._is_running:
            raise UnsupportedError("it was called from within another call")
        with inference(self.model.device):
            snapshot, engine = self._current()
            call = read_call(self.model, args, kwargs)
            snapshot.check_length(call.request.longest + call.request.max_new_tokens)
        return snapshot, engine, call

    def _generate(self, snapshot: Snapshot, engine: Engine, call: GenerateCall) -> Tensor:
        count = engine.max_steps(call.request)
        check_vocabulary(self.model, [pick(prompt) for prompt in call.request.prompts for pick in (min, max)])
        if call.streamer is not None:
            call.streamer.put(call.input_ids.cpu())
        try:
            self._is_running = True
            steps, was_cut = _run(snapshot, engine, call, count)
        finally:
            self._is_running = False
        if was_cut:
            context = snapshot.weights.architecture.context
            logger.warning("The text has filled the model's context of %d tokens, and ends there.", context)
        new = torch.tensor(steps, dtype=torch.int64, device=call.input_ids.device)
        if call.streamer is not None:
            call.streamer.end()
        return torch.cat([call.input_ids, new.T], dim=1)


_engines: weakref.WeakSet[MirroredEngine] = weakref.WeakSet()


def _after_fork() -> None:
    """Gives up the lock and the cache of a call that another thread was making, which will never end in the child."""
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
    """Ends the streamer on an error, or a reader in another thread would wait for ever."""
    try:
        yield
    except BaseException:
        if streamer is not None:
            streamer.end()
        raise


def _needs_engine(reason: UnsupportedError) -> InputError:
    return InputError(f"A quantized cache needs awq's engine, but {reason}. Leave out kv_bits (--kv-bits).")


def _run(snapshot: Snapshot, engine: Engine, call: GenerateCall, count: int) -> tuple[list[list[int]], bool]:
    weights = snapshot.weights
    try:
        with inference(weights.device), closing(engine.stream(call.request)) as stream:
            snapshot.refresh()
            return _until_stopped(stream, call, weights.architecture.context)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    engine.free_cache()  # outside the handler, whose traceback would keep the cache alive
    raise _out_of_memory(engine, call.request, count)


def _out_of_memory(engine: Engine, request: Request, count: int) -> OutOfMemoryError:
    layout = engine.decoder.layout(engine.kv_bits)
    prompt_bytes = sum(map(len, request.prompts)) * layout.bytes_per_slot
    total_bytes = prompt_bytes + count * len(request.prompts) * layout.bytes_per_slot
    could_quantize = not engine.kv_bits and layout.head_size in kv.HEAD_SIZES
    return OutOfMemoryError(
        f"Generation ran out of memory on {engine.decoder.device}. The cache takes {prompt_bytes / 1e9:.2f} GB "
        f"for the prompts, and up to {total_bytes / 1e9:.2f} GB with the answers. "
        "Use fewer or shorter prompts, or a lower max_new_tokens."
        + (" kv_bits=8 (--kv-bits 8) makes the cache smaller." if could_quantize else "")
    )


def _until_stopped(stream: Iterable[list[int]], call: GenerateCall, context: int) -> tuple[list[list[int]], bool]:
    """Each step's tokens, with padding after a sequence's end, and whether the context cut one short."""
    request, steps, text = call.request, [], call.input_ids
    stopped: set[int] = set()
    full: set[int] = set()  # the rows that the context stopped
    first_full = context - request.longest  # after so many steps
    for chosen in stream:
        tokens = chosen
        if stopped and call.pad_token is not None:
            tokens = [call.pad_token if row in stopped else token for row, token in enumerate(chosen)]
        elif full:
            tokens = [call.filler if row in full else token for row, token in enumerate(chosen)]
        steps.append(tokens)
        if call.streamer is not None:
            call.streamer.put(torch.tensor(tokens, device="cpu"))
        if not call.stop_tokens.isdisjoint(tokens):
            stopped.update(row for row, token in enumerate(tokens) if token in call.stop_tokens)
        if call.stopping_criteria:
            text = torch.cat([text, torch.tensor(tokens, device=text.device)[:, None]], dim=1)
            for criterion in call.stopping_criteria:
                verdicts = torch.as_tensor(criterion(text, None)).expand(len(tokens)).tolist()
                stopped.update(row for row, verdict in enumerate(verdicts) if verdict)
        if first_full <= len(steps) < request.max_new_tokens:
            full |= {row for row, prompt in enumerate(request.prompts) if len(prompt) + len(steps) == context} - stopped
            stopped |= full
        if len(stopped) == len(tokens):
            break
    return steps, bool(full)
