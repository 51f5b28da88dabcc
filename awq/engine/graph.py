"""A CUDA graph of a function that reads and writes only tensors that stay where they are."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from awq.ops.dispatch import slow_calls

_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Graph:
    """A captured function. Making one first runs the function, to load its kernels and give cuBLAS a workspace.

    The capture itself runs nothing. A graph has a stream to itself for as long as it lives: cuBLAS's workspace belongs
    to the stream, and some releases of torch free it with any graph that was captured there.
    """

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        idle = _idle_streams[device]
        side = idle.pop() if idle else torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, side)
        stream = torch.cuda.current_stream(device)
        side.wait_stream(stream)
        try:
            with torch.cuda.stream(side):
                before = slow_calls()
                function()
                self._graph = _capture(function) if slow_calls() == before else None
        finally:
            stream.wait_stream(side)

    def replay(self, function: Callable[[], None]) -> None:
        """Replays the graph, or calls the function if an op had no kernel: a reference may read tensors on the host."""
        if self._graph is None:
            function()
        else:
            self._graph.replay()


def _capture(function: Callable[[], None]) -> torch.cuda.CUDAGraph:
    with suppress(torch.cuda.OutOfMemoryError):
        return _capture_once(function)
    torch.cuda.empty_cache()  # a capture can't take back what torch's allocator has cached
    return _capture_once(function)


def _capture_once(function: Callable[[], None]) -> torch.cuda.CUDAGraph:
    # Not `torch.cuda.graph`, which first collects garbage and empties the allocator.
    graph = torch.cuda.CUDAGraph()
    with _no_garbage_collection():
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
    return graph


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
