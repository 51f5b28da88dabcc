"""Tables as spreadsheets save them: any common separator, perhaps with a title above the header."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from awq.corpus.documents import MAX_ROW, PIECE, Interpreter, Row, row_too_long
from awq.errors import InputError

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # for a table of one column, where a comma is part of the text
HEADER_LINES = 20  # the header is among the first so many lines that aren't blank


def csv_rows(file: TextIO, name: str, interpreter: Interpreter) -> Iterator[Row]:
    lines = _Lines(file)
    header, separator, read_ahead = _find_header(lines, name, interpreter)
    reader = csv.reader(chain(read_ahead, lines), delimiter=separator, skipinitialspace=True)
    lines_above = lines.count - len(read_ahead)
    while True:
        place = f"line {lines_above + reader.line_num + 1} of {name}"
        lines.start_row()
        limit = csv.field_size_limit(2 * MAX_ROW)  # it is global, so others get theirs back between rows
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(f"Can't read {place}: {error}. Repair or remove it.") from error
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        if _filled(cells[len(header) :]):
            raise InputError(
                f"There are {len(cells)} fields in {place}, and {len(header)} in the header. "
                f"Put text that holds {separator!r} in double quotes."
            )
        if _filled(cells) and cells != header:  # files joined by `cat` repeat it
            yield place, dict(zip(header, cells, strict=False))
        if lines.was_cut:
            raise row_too_long(place)


class _Lines:
    """A file's lines, which end early if one row takes more than MAX_ROW characters."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._room = file, MAX_ROW
        self.count = 0

    def start_row(self) -> None:
        self._room = self._room and MAX_ROW

    @property
    def was_cut(self) -> bool:
        return self._room == 0

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(self._room):
            self._room -= len(line)
            self.count += 1
            yield line


def _find_header(lines: _Lines, name: str, interpreter: Interpreter) -> tuple[list[str], str, list[str]]:
    """The columns, the separator, and the lines of data that were read to find them."""
    seen: list[str] = []
    widest: list[str] = []
    for line in islice(filter(str.strip, _recording(lines, seen)), HEADER_LINES):
        splits = {separator: _split(line, separator) for separator in SEPARATORS}
        separator = max(splits, key=lambda each: (any(map(interpreter.knows, splits[each])), len(splits[each])))
        cells = splits[separator]
        # What stands above a header is narrower. Otherwise this is a row of data that happens to say "text".
        if _filled(cells) > _filled(widest):
            if any(map(interpreter.knows, cells)):
                return cells, separator if len(cells) > 1 else NO_SEPARATOR, []
            widest = cells
    first = next(filter(str.strip, seen), "")
    columns = max((_split(first, separator) for separator in SEPARATORS), key=len)
    if len(columns) > 1:
        raise interpreter.no_column(name, columns)
    return [""], NO_SEPARATOR, seen  # one column, whose first row may well be text


def _recording(lines: _Lines, seen: list[str]) -> Iterator[str]:
    for line in lines:
        seen.append(line)
        yield line


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:PIECE].replace("\0", "")], delimiter=separator, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
