"""Clocks, and the two ceilings of the roofline. All times are microseconds a call."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from awq.bench.spec import Clock

Job = Callable[[], object]
Sampler = Callable[[], Callable[[], float]]  # starts one sample; the result reads it once the device is idle

MIN_ROUNDS, MAX_ROUNDS = 5, 21
SECONDS_PER_COMPARISON = 1.0  # rounds past the minimum stop here
GRAPH_MICROSECONDS = 1000  # long enough for the host to launch the next graph meanwhile
MAX_GRAPH_CALLS = 512
HOST_CALLS = 100  # few enough never to fill the launch queue
REST_SECONDS = 1.0  # a large matmul lowers a GPU's clock, which the next case shouldn't inherit
CPU_CACHE_BYTES = 64 << 20
CACHE_MULTIPLE = 4
MAX_COPIES = 1024


def copies_past_cache(operand_bytes: int, device: torch.device) -> int:
    """How many copies of an operand to take turns with, so that none is in cache when its turn comes."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else CPU_CACHE_BYTES
    return min(max(2, math.ceil(CACHE_MULTIPLE * cache / operand_bytes)), MAX_COPIES)


def compare(jobs: Mapping[str, Sequence[Job]], clock: Clock, device: torch.device) -> dict[str, list[float]]:
    """Samples of each entry's time. Entries take turns, so that all see the same clock rate and temperature."""
    on_graph = clock == "device" and device.type == "cuda"
    samplers = {
        name: _graph_sampler(turns, device) if on_graph else _eager_sampler(turns, clock, device)
        for name, turns in jobs.items()
    }
    warm_up_seconds = _seconds(lambda: [sample() for sample in samplers.values()], device)
    rounds = min(max(MIN_ROUNDS, int(SECONDS_PER_COMPARISON / warm_up_seconds)), MAX_ROUNDS)
    readers: dict[str, list[Callable[[], float]]] = {name: [] for name in samplers}
    order = list(samplers)
    for _ in range(rounds):
        order = order[1:] + order[:1]
        for name in order:
            readers[name].append(samplers[name]())
    _synchronize(device)
    return {name: [read() for read in samples] for name, samples in readers.items()}


@dataclass(frozen=True)
class Roofline:
    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> "Roofline":
        on_gpu = device.type == "cuda"
        data = torch.rand(2**16 if on_gpu else 2**15, 4096, device=device)
        size = 4096 if on_gpu else 1024
        square = torch.randn(size, size, device=device)
        narrow = square.to(dtype)

        def fastest(*ways: Job) -> float:
            samples = compare({str(index): [way] for index, way in enumerate(ways)}, "device", device)
            return min(statistics.median(times) for times in samples.values()) / 1e6

        reading = fastest(data.sum, lambda: data @ data[0])
        # Most CPUs emulate 16-bit arithmetic, so there fp32 may set the ceiling.
        multiplying = fastest(lambda: narrow @ narrow.T, *([] if on_gpu else [lambda: square @ square.T]))
        time.sleep(REST_SECONDS if on_gpu else 0)
        return cls(data.nbytes / reading, 2 * size**3 / multiplying)

    def floor(self, flops: int, bytes_moved: int) -> float:
        return max(flops / self.flops_per_second, bytes_moved / self.bytes_per_second) * 1e6


def _graph_sampler(turns: Sequence[Job], device: torch.device) -> Sampler:
    def capture(calls: Sequence[Job]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
        graph.replay()  # the first replay uploads it
        return graph

    stream = torch.cuda.Stream(device)
    _synchronize(device)
    with torch.cuda.stream(stream):
        turns[0]()  # libraries set up a workspace for each stream, which they can't do while it is captured
    graph = capture(turns)
    passes = math.ceil(GRAPH_MICROSECONDS / (_seconds(graph.replay, device) * 1e6))
    passes = max(1, min(passes, MAX_GRAPH_CALLS // len(turns)))
    if passes > 1:
        graph = capture(list(turns) * passes)

    def sample() -> Callable[[], float]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        return lambda: start.elapsed_time(end) * 1e3 / (passes * len(turns))

    return sample


def _eager_sampler(turns: Sequence[Job], clock: Clock, device: torch.device) -> Sampler:
    upcoming = itertools.cycle(turns)
    count = HOST_CALLS if clock == "host" else 1

    def sample() -> Callable[[], float]:
        calls = list(itertools.islice(upcoming, count))
        _synchronize(device)
        start = time.perf_counter()
        for call in calls:
            call()
        if clock != "host":
            _synchronize(device)
        elapsed = time.perf_counter() - start
        return lambda: elapsed * 1e6 / count

    return sample


def _seconds(job: Job, device: torch.device) -> float:
    return _eager_sampler([job], "wall", device)()() / 1e6


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
