"""Recording a pass and running it again without Python: as a CUDA graph on a GPU, and as a tape on a CPU."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from awq.ops.dispatch import slow_calls, warn_once
from awq.ops.tape import Tape

# The tokens that a graph may have. Up to 8 they are exact, since padding would wake experts of its own.
GRAPH_SIZES = (*range(1, 8), *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
# A pass with a prompt in it has graphs only if they were made ahead, since most such sizes never come twice.
PROMPT_GRAPH_SIZES, PROMPT_GRAPH_SEQUENCES = range(32, 513, 32), (8, 32, 128, 512)
MAX_TAPE_TOKENS = 16  # with more, Python's share of a pass is small
KEPT_TAPE_TOKENS = 96  # of all tapes together, as each keeps every layer's activations

Function = Callable[[], Tensor]  # which reads only tensors that stay where they are

_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Variant(NamedTuple):
    """What passes must share to share a recording."""

    tokens: int
    has_adapters: bool
    sequences: int | None = None  # None if each token attends as a sequence of its own


class Tapes:
    """The CPU's recordings. Those that were used longest ago are dropped."""

    def __init__(self) -> None:
        self.recorded: dict[Variant, tuple[Tape, Tensor]] = {}

    def variant(self, exact: Variant) -> Variant | None:
        """The recording that would serve such a pass, if any."""
        return exact if exact.tokens <= MAX_TAPE_TOKENS and exact.sequences is None else None

    def run(self, variant: Variant, prepare: Callable[[], None], function: Function) -> Tensor:
        """`prepare` has torch's ops, which a tape can't hold."""
        prepare()
        if variant in self.recorded:
            tape, result = self.recorded[variant] = self.recorded.pop(variant)
            if tape.gap:
                return function()
            tape.replay()
            return result
        tape = Tape()
        with tape.recording():
            result = function()
        if tape.gap:
            warn_once(f"Decoding calls each kernel from Python, which is slower than replaying a tape. {tape.gap}")
        self.recorded[variant] = tape, result
        while sum(each.tokens for each in self.recorded) > KEPT_TAPE_TOKENS:
            del self.recorded[next(iter(self.recorded))]
        return result


class Graphs:
    """The GPU's recordings. They share their memory, so a result lasts only until the next pass.

    They also have a stream to themselves for as long as they live: cuBLAS's workspace belongs to the stream, and some
    releases of torch free it with any graph that was captured there.
    """

    def __init__(self, device: torch.device) -> None:
        self.recorded: dict[Variant, tuple[torch.cuda.CUDAGraph, Tensor] | None] = {}
        idle = _idle_streams[device]
        self._stream = idle.pop() if idle else torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, self._stream)

    def variant(self, exact: Variant) -> Variant | None:
        padded = _padded(exact)
        return padded if exact.sequences is None or padded in self.recorded else None

    def run(self, variant: Variant, prepare: Callable[[], None], function: Function) -> Tensor:
        def both() -> Tensor:
            prepare()
            return function()

        if variant not in self.recorded:
            return self._record(variant, both)
        if (recorded := self.recorded[variant]) is None:
            return both()
        graph, result = recorded
        graph.replay()
        return result

    def _record(self, variant: Variant, function: Function) -> Tensor:
        """Runs the function, which loads its kernels, and then captures it, which runs nothing."""
        stream = torch.cuda.current_stream()
        self._stream.wait_stream(stream)
        try:
            with torch.cuda.stream(self._stream):
                before, result = slow_calls(), function()
                # An op that has no kernel may read tensors on the host, which a graph can't.
                self.recorded[variant] = self._capture(function) if slow_calls() == before else None
        finally:
            stream.wait_stream(self._stream)
        return result

    def _capture(self, function: Function) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        with suppress(torch.cuda.OutOfMemoryError):
            return self._capture_once(function)
        torch.cuda.empty_cache()  # a capture can't take back what torch's allocator has cached
        return self._capture_once(function)

    def _capture_once(self, function: Function) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        # Not `torch.cuda.graph`, which first collects garbage and empties the allocator.
        graph, pool = torch.cuda.CUDAGraph(), next((each[0].pool() for each in self.recorded.values() if each), None)
        with _no_garbage_collection():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                return graph, function()
            finally:
                graph.capture_end()


def _padded(exact: Variant) -> Variant | None:
    sizes = GRAPH_SIZES if exact.sequences is None else PROMPT_GRAPH_SIZES
    if (tokens := next((size for size in sizes if size >= exact.tokens), None)) is None:
        return None
    if exact.sequences is None:
        return exact._replace(tokens=tokens)
    # One sequence more, which has no keys, takes the padding.
    sequences = next((size for size in PROMPT_GRAPH_SEQUENCES if size > exact.sequences), None)
    return None if sequences is None else Variant(tokens, exact.has_adapters, min(sequences, tokens))


def graph_variants(max_sequences: int, has_adapters: bool) -> list[Variant]:
    """All that passes of so many sequences can have. The largest come first, so that the others fit in their memory."""
    counts = range(1, max_sequences + 1)
    passes = [Variant(tokens, has_adapters) for tokens in counts]
    passes += [
        Variant(tokens, has_adapters, count) for tokens in PROMPT_GRAPH_SIZES for count in counts if count < tokens
    ]
    return sorted(dict.fromkeys(filter(None, map(_padded, passes))), key=lambda variant: -variant.tokens)


def make_recordings(device: torch.device) -> Tapes | Graphs:
    return Graphs(device) if device.type == "cuda" else Tapes()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, since destroying another graph would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
