"""Parquet and Arrow files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from awq.corpus.documents import Interpreter, Row, numbered
from awq.corpus.spans import MIN_PARTS, shares
from awq.support.extras import require

ROWS_AT_ONCE = 64
BUFFER = 2**20  # bytes; without one, a Parquet column is read whole
MAX_DECODED = 2**31  # bytes of row groups that are gone through to reach rows in their middles


def arrow_rows(
    file: IO[bytes], path: Path, is_parquet: bool, interpreter: Interpreter, spans: Sequence[range] | None, of: int
) -> Iterator[Row]:
    """A table's rows. With `spans` of the source's `of` bytes, only those at the same shares of the table."""
    arrow = require("pyarrow", f"Reading {path}")
    if is_parquet:
        table = require("pyarrow.parquet", f"Reading {path}").ParquetFile(file, buffer_size=BUFFER, pre_buffer=False)
        sizes = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
        columns = _worth_reading(table.schema_arrow, interpreter)

        def batches(group: int) -> Iterable[Any]:
            return table.iter_batches(ROWS_AT_ONCE, [group], columns, use_threads=False)
    else:
        opener = arrow.ipc.open_file if file.read(6) == b"ARROW1" else arrow.ipc.open_stream
        table = opener(arrow.memory_map(str(path))).read_all()  # which copies nothing
        table = table.select(_worth_reading(table.schema, interpreter))
        sizes = [len(table)]

        def batches(group: int) -> Iterable[Any]:
            return table.to_batches(ROWS_AT_ONCE)

    count, size = sum(sizes), path.stat().st_size
    wanted = (
        [range(count)]
        if spans is None
        else [range(-(-s.start * count // size), -(-s.stop * count // size)) for s in spans]
    )
    first = 1
    for group, (rows, ranges) in enumerate(zip(sizes, shares(wanted, sizes), strict=True)):
        if is_parquet and of > MAX_DECODED and rows * size < count * of // MIN_PARTS:  # the groups' starts are spread
            ranges = [range(sum(map(len, ranges)))]
        yield from _rows_in(batches(group), [each for each in ranges if each], str(path), first)
        first += rows


def _rows_in(batches: Iterable[Any], ranges: list[range], name: str, first: int) -> Iterator[Row]:
    start = 0
    for batch in batches if ranges else ():
        stop = start + len(batch)
        while ranges and ranges[0].start < stop:
            low, high = max(ranges[0].start, start), min(ranges[0].stop, stop)
            yield from numbered("row", name, batch.slice(low - start, high - low).to_pylist(), first + low)
            if ranges[0].stop > stop:
                break
            del ranges[0]
        if not ranges:
            return
        start = stop


def _worth_reading(schema: Any, interpreter: Interpreter) -> list[str]:
    """Beside a known column, those with images or sound are left undecoded."""
    needed = interpreter.needed(schema.names)
    if not any(map(interpreter.knows, needed)):
        return needed
    return [name for name in needed if interpreter.knows(name) or "binary" not in str(schema.field(name).type)]
