"""Checks each provider against the reference, then times those that are right."""

import contextlib
import functools
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from awq.bench import timing
from awq.bench.spec import OURS, Call, Op, Point, Settings, Unavailable, Workload
from awq.errors import InputError
from awq.ops.w4a16.reference import relative_error
from awq.support.messages import listing, summary
from awq.support.progress import progress

SUM = "sum"  # the label of the rows that add up all workloads


@dataclass(frozen=True)
class Row:
    """Times are microseconds. A provider that wasn't timed has a `note` in their place."""

    workload: str
    tokens: int
    provider: str
    floor: float | None  # the roofline, where the clock is the device's
    p10: float | None = None
    p50: float | None = None
    p90: float | None = None
    error: float | None = None
    note: str | None = None

    @property
    def roofline_share(self) -> float | None:
        return self.floor / self.p50 if self.floor and self.p50 else None


def run(
    op: Op, settings: Settings, tokens: Sequence[int], roofline: timing.Roofline, only: Collection[str] = ()
) -> list[Row]:
    """A row for each workload, token count and provider, then their sums over the workloads."""
    rows: list[Row] = []
    with torch.no_grad():
        for workload in op.workloads(settings):
            with progress(f"Timing {workload.label}", len(tokens), "case") as bar:
                for count in tokens:
                    rows += _time_case(op, workload, count, settings.device, roofline, only)
                    bar.update()
    cases = dict.fromkeys((row.tokens, row.provider) for row in rows)
    return rows + [_add_up([row for row in rows if (row.tokens, row.provider) == case]) for case in cases]


def _time_case(
    op: Op, workload: Workload, tokens: int, device: torch.device, roofline: timing.Roofline, only: Collection[str]
) -> list[Row]:
    point = workload.point(tokens)
    if unknown := set(only) - set(point.providers):
        raise InputError(f"There is no provider {listing(sorted(unknown))}. Use {listing(point.providers)}.")
    names = [name for name in point.providers if not only or name in only]
    notes: dict[str, str] = {}
    errors, jobs = {}, {}
    for name in names:
        with _noting_failure(notes, name):
            calls = point.providers[name]()
            errors[name] = _check(name, calls[0], point, workload.tolerance)
            jobs[name] = [functools.partial(call, point.x) for call in calls]

    samples = timing.compare(jobs, op.clock, device)
    floor = roofline.floor(point.flops, point.bytes_moved) if op.clock == "device" else None
    row = functools.partial(Row, workload.label, tokens)
    timed = {name: row(name, floor, *_percentiles(times), errors[name]) for name, times in samples.items()}
    return [timed.get(name) or row(name, floor, note=notes[name]) for name in names]


def _check(name: str, call: Call, point: Point, tolerance: float) -> float:
    expected = point.expected if name == OURS or point.expected_of_peers is None else point.expected_of_peers
    error = relative_error(point.comparable(call(point.x)), expected)
    if not error <= tolerance:
        raise Unavailable(f"wrong result: off by {error:.1e}")
    return error


@contextlib.contextmanager
def _noting_failure(notes: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as reason:
        notes[name] = str(reason)
    except Exception as error:  # a peer may raise anything, and the others' rows are still wanted
        notes[name] = f"failed: {summary(error)}"


def _percentiles(samples: list[float]) -> tuple[float, float, float]:
    deciles = statistics.quantiles(samples, n=10, method="inclusive")
    return deciles[0], deciles[4], deciles[8]


def _add_up(rows: list[Row]) -> Row:
    def total(field: str) -> float | None:
        values = [getattr(row, field) for row in rows]
        return None if None in values else sum(values)

    note = next((row.note for row in rows if row.note), None)
    error = None if note else max(row.error or 0.0 for row in rows)
    first = rows[0]
    return Row(SUM, first.tokens, first.provider, total("floor"), total("p10"), total("p50"), total("p90"), error, note)
