"""Even, seeded choices: which parts of something too large to read are read."""

import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

SEED = 0
WINDOWS = 1024
MIN_PARTS = 32  # the starts of this many equal files or shards stand for them all


def evenly(items: Sequence[T], count: int) -> list[T]:
    """One item at random from each of `count` equal parts, so that no period in the data is met at one phase."""
    if count >= len(items):
        return list(items)
    generator = random.Random(SEED)
    bounds = ((len(items) * part // count, len(items) * (part + 1) // count) for part in range(count))
    return [items[start + int(generator.random() * (stop - start))] for start, stop in bounds]


def windows(total: int, limit: int) -> list[range]:
    """Ranges within `total` that take about `limit` in all."""
    if total <= limit:
        return [range(total)]
    width = max(1, limit // WINDOWS)
    return [range(start, min(start + width, total)) for start in evenly(range(0, total, width), limit // width)]


def shares(spans: Sequence[range], sizes: Sequence[int]) -> Iterator[list[range]]:
    """What the ordered `spans` cover of each of some parts that lie end to end, counted from that part's start."""
    start, first = 0, 0
    for size in sizes:
        while first < len(spans) and spans[first].stop <= start:
            first += 1
        last = first
        while last < len(spans) and spans[last].start < start + size:
            last += 1
        yield [range(max(span.start - start, 0), min(span.stop - start, size)) for span in spans[first:last]]
        start += size
