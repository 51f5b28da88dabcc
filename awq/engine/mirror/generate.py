"""transformers' `generate`, on the engine where that gives the same result, and on transformers' loop where not."""

import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from awq.engine.generation import MAX_SEQUENCES, Engine, EngineOptions, check_kv_bits, check_prompt_length, inference
from awq.engine.mirror.arguments import GenerateCall, read_call
from awq.engine.mirror.checks import UnsupportedError
from awq.engine.mirror.lockstep import run_in_lockstep
from awq.engine.mirror.lora import unwrapped
from awq.engine.mirror.snapshot import Snapshot
from awq.engine.model import Decoder
from awq.engine.request import Request
from awq.engine.runner import CHUNK_TOKENS
from awq.errors import AWQError, InputError, is_out_of_memory
from awq.hf.text.tokens import check_vocabulary
from awq.ops import kv
from awq.support.messages import get_logger

logger = get_logger(__name__)

NO_ADAPTER_NAME = "__base__"  # peft's


class OutOfMemoryError(AWQError, torch.cuda.OutOfMemoryError):
    """Generation ran out of memory. Handlers of torch's error catch this one too."""


class MirroredEngine:
    """An engine that follows a transformers model through later changes to it. Calls from several threads take turns.

    With `reuse_cache`, a call may skip what earlier ones left in the cache, so the weights must not be written to.
    With `kv_bits`, what would go to transformers' loop is an error, since that loop's cache isn't quantized.
    The model is read, and its layers fused, at once, or if `lazy` by the first call.
    """

    def __init__(self, model: Any, reuse_cache: bool = False, kv_bits: int | None = None, lazy: bool = False) -> None:
        check_kv_bits(kv_bits)
        self.model, self._reuse_cache, self.kv_bits = model, reuse_cache, kv_bits
        self._lock = threading.RLock()
        self._is_running = False
        self._warnings: set[str] = set()
        self._snapshots: list[Snapshot] = []  # the model's, and its assistant's if the last call had one
        self._engine: Engine | None = None
        _engines.add(self)
        if not lazy:
            try:
                with inference(model.device):
                    self._current()
            except UnsupportedError as reason:
                if kv_bits:
                    raise needs_engine(reason) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return MirroredEngine, (self.model, self._reuse_cache, self.kv_bits, True)  # a copy records its own steps

    def release(self) -> None:
        """Frees the cache and lets go of the weights, until the next call."""
        with self._lock:
            self._snapshots, self._engine = [], None

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, with the same arguments."""
        with ending_on_error(kwargs.get("streamer")):
            with self._lock:
                try:
                    call = self._accept(args, kwargs)
                except UnsupportedError as reason:
                    if self.kv_bits:
                        raise needs_engine(reason) from None
                    self.warn_once(f"`generate` runs in transformers' slower loop: {reason}.")
                else:
                    return self._generate(call)
            if kwargs.get("prompt_lookup_num_tokens") == 0:  # transformers spells that None
                kwargs["prompt_lookup_num_tokens"] = None
            return self.model.generate(*args, **kwargs)

    def logits(self, text: Sequence[int]) -> Tensor:
        """The logits [tokens, vocabulary] of a text that fits the context, with every position reading the cache."""
        with self._lock, inference(self.model.device):
            try:
                snapshot = self._current()
                snapshot.check_length(len(text))
                adapter = snapshot.active_adapter()
            except UnsupportedError as reason:
                raise needs_engine(reason) from None
            snapshot.refresh()
            return self._engine_for(1).logits(text, adapter)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)

    def _current(self) -> Snapshot:
        """The model's snapshot, made anew if the model has changed."""
        if not self._snapshots or not self._snapshots[0].matches(unwrapped(self.model)):
            self.release()
            self._snapshots = [read_model(self.model, self.kv_bits)]
        return self._snapshots[0]

    def _follow_assistant(self, assistant: Any) -> None:
        models = [] if assistant is None else [unwrapped(assistant)]
        if len(models) != len(self._snapshots[1:]) or not all(map(Snapshot.matches, self._snapshots[1:], models)):
            self._engine = None
            try:
                self._snapshots[1:] = [Snapshot(model) for model in models]
            except UnsupportedError as reason:
                raise UnsupportedError(f"for the assistant model, {reason}") from None

    def _engine_for(self, sequences: int) -> Engine:
        if self._engine is None or self._engine.options.max_sequences < sequences:
            self._engine = None  # and its cache, before the next is made
            weights, *draft = (snapshot.weights for snapshot in self._snapshots)
            self._engine = Engine(weights, EngineOptions(self.kv_bits, None, max(sequences, MAX_SEQUENCES)), *draft)
        return self._engine

    def _accept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GenerateCall:
        """Raises UnsupportedError unless the engine can run this call of the model as it now is."""
        if self._is_running:
            raise UnsupportedError("it was called from within another call")
        with inference(self.model.device):
            snapshot, call = self._current(), read_call(self.model, args, kwargs)
            snapshot.check_length(call.longest + call.requests[0].max_new_tokens)
            self._follow_assistant(call.assistant)
        adapters = _adapters(snapshot, call)
        return replace(
            call, requests=[replace(each, adapter=name) for each, name in zip(call.requests, adapters, strict=True)]
        )

    def _generate(self, call: GenerateCall) -> Tensor:
        context = self._snapshots[0].weights.architecture.context
        check_prompt_length(call.longest, context)
        check_vocabulary(self.model, [pick(request.prompt) for request in call.requests for pick in (min, max)])
        if call.streamer is not None:
            call.streamer.put(call.input_ids.cpu())
        try:
            self._is_running = True
            steps, was_cut = self._run(call)
        finally:
            self._is_running = False
        if was_cut:
            logger.warning("The text has filled the model's context of %d tokens, and ends there.", context)
        new = torch.tensor(steps, dtype=torch.int64, device=call.input_ids.device)
        if call.streamer is not None:
            call.streamer.end()
        return torch.cat([call.input_ids, new.T], dim=1)

    def _run(self, call: GenerateCall) -> tuple[list[list[int]], bool]:
        try:
            with inference(self.model.device):
                return run_in_lockstep(self._start(call), call)
        except BaseException as error:
            if is_out_of_memory(error) or (self._engine is not None and self._engine.sequences):
                self._engine = None  # a step, or the cache's growth, may have been left half done
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the cache alive.
        raise _out_of_memory(self._snapshots[0], self.kv_bits, call.requests)

    def _start(self, call: GenerateCall) -> Engine:
        for snapshot in self._snapshots:
            snapshot.refresh()
        engine, device = self._engine_for(len(call.requests)), self.model.device
        if not self._reuse_cache:
            engine.reset()
        engine.scheduler.chunk_tokens = call.chunk_tokens or CHUNK_TOKENS[device.type]
        engine.drafter.max_draft = call.max_draft
        is_random = call.requests[0].sampling.temperature > 0
        seed = int(torch.randint(2**62, (), device=device)) if is_random else 0
        for row, request in enumerate(call.requests):
            engine.add(row, replace(request, sampling=replace(request.sampling, seed=seed + row)))
        engine.trim()
        return engine


def read_model(model: Any, kv_bits: int | None) -> Snapshot:
    """Raises UnsupportedError unless the engine can run the model with such a cache."""
    snapshot = Snapshot(unwrapped(model))
    if kv_bits and (size := snapshot.weights.architecture.head_size) not in kv.HEAD_SIZES:
        raise UnsupportedError(f"its kernels take heads of 32 to 256 in steps of 32, not {size}")
    return snapshot


def _adapters(snapshot: Snapshot, call: GenerateCall) -> list[str | None]:
    if call.adapter_names is None:
        return [snapshot.active_adapter()] * len(call.requests)
    if unknown := set(call.adapter_names) - {*snapshot.weights.adapters, NO_ADAPTER_NAME}:
        raise InputError(f"The model has no adapter named {min(unknown)!r}. Load it, or give {NO_ADAPTER_NAME!r}.")
    return [None if name == NO_ADAPTER_NAME else name for name in call.adapter_names]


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


def needs_engine(reason: UnsupportedError) -> InputError:
    return InputError(f"A quantized cache needs awq's engine, but {reason}. Leave out kv_bits (--kv-bits).")


def _out_of_memory(snapshot: Snapshot, kv_bits: int | None, requests: list[Request]) -> OutOfMemoryError:
    decoder = Decoder(snapshot.weights)
    layout, context = decoder.layout(kv_bits), decoder.architecture.context
    prompt_bytes = sum(len(each.prompt) for each in requests) * layout.bytes_per_slot
    total_bytes = sum(min(len(each.prompt) + each.max_new_tokens, context) for each in requests) * layout.bytes_per_slot
    could_quantize = not kv_bits and layout.head_size in kv.HEAD_SIZES
    return OutOfMemoryError(
        f"Generation ran out of memory on {decoder.device}. The cache takes {prompt_bytes / 1e9:.2f} GB "
        f"for the prompts, and up to {total_bytes / 1e9:.2f} GB with the answers. "
        "Use fewer or shorter prompts, or a lower max_new_tokens."
        + (" kv_bits=8 (--kv-bits 8) makes the cache smaller." if could_quantize else "")
    )
