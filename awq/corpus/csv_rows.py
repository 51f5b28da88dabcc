"""Tables as spreadsheets and programs save them: any common separator, quoted or not, perhaps under a title.

The standard reader splits each row. Sniffers (its own, CleverCSV's and DuckDB's) take a title for the header, and a
comma in the only column for a separator, so the header is found here.
"""

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TextIO

from awq.corpus.documents import MAX_ROW, PIECE, Row, row_too_long
from awq.errors import InputError

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # for a table of one column, where a comma is part of the text
HEADER_LINES = 20  # the header is among the first so many lines that aren't blank
MAX_NAME_WORDS, MAX_NAME = 4, 40  # of a column's name that isn't a known one
_UNCLOSED = "unexpected end of data"


class _Lines:
    """A file's lines, with a look at those to come. One row may take MAX_ROW characters."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name, self._ahead = file, name, deque[str]()
        self.count = 0
        self.start_row()

    def start_row(self) -> None:
        self.place, self._room = f"line {self.count + 1} of {self._name}", MAX_ROW

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if not (line := self._ahead.popleft() if self._ahead else self._read()):
            raise StopIteration
        self.count, self._room = self.count + 1, self._room - len(line)
        if self._room < 0:
            raise row_too_long(self.place, "Split it up, or close its quotes")
        return line

    def coming(self, count: int) -> list[tuple[int, str]]:
        """The next lines that aren't blank, each with how many lines come before it."""
        found = [(index, line) for index, line in enumerate(self._ahead) if line.strip()]
        while len(found) < count and (line := self._read()):
            found += [(len(self._ahead), line)] if line.strip() else []
            self._ahead.append(line)
            if len(line) > MAX_ROW:
                break
        return found[:count]

    def _read(self) -> str:
        return self._file.readline(MAX_ROW + 1).replace("\0", "")  # before Python 3.11, the reader refuses a NUL


def csv_rows(file: TextIO, name: str, knows: Callable[[str], bool]) -> Iterator[Row]:
    lines = _Lines(file, name)
    header, separator, above = _find_header(lines.coming(HEADER_LINES), name, knows)
    for _ in range(above):
        next(lines)
    lines.start_row()
    for line in lines:
        cells = _cells(line, lines, separator, len(header))
        if _filled(cells[len(header) :]):
            raise InputError(
                f"There are {len(cells)} fields in {lines.place}, and {len(header)} in the header. "
                f"Put text that holds {separator!r} in double quotes."
            )
        if _filled(cells) and [cell.strip() for cell in cells] != header:  # files joined by `cat` repeat it
            yield lines.place, dict(zip(header, chain(cells, [""] * len(header)), strict=False))
        lines.start_row()


def _cells(line: str, lines: _Lines, separator: str, width: int) -> list[str]:
    """The cells of the row that starts with this line.

    Most TSV files have no quoting, so there a quote may be plain text.
    """
    unquoted = line.removesuffix("\n").split(separator)
    if '"' not in line:
        return unquoted
    try:
        cells = _parse([line], separator)
        return unquoted if separator == "\t" and len(cells) < len(unquoted) == width else cells
    except csv.Error as error:
        if _UNCLOSED not in str(error):  # text follows a closing quote
            return unquoted if len(unquoted) == width else _parse([line], separator, strict=False)
    if separator == "\t" and 1 < width == len(unquoted):
        following = [later.split(separator) for _, later in lines.coming(1)]
        if all(len(cells) == width and cells[0].strip() for cells in following):
            return unquoted
    try:
        return _parse(chain([line], lines), separator)
    except csv.Error as error:
        raise InputError(
            f"A quote in {lines.place} opens a field that is never rightly closed. "
            "Put the whole field in double quotes, and double those within it."
        ) from error


def _parse(lines: Iterable[str], separator: str, strict: bool = True) -> list[str]:
    limit = csv.field_size_limit(2 * MAX_ROW)  # it is global, so others get theirs back between rows
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), [])
    finally:
        csv.field_size_limit(limit)


def _find_header(lines: list[tuple[int, str]], name: str, knows: Callable[[str], bool]) -> tuple[list[str], str, int]:
    """The columns, the separator, and the number of lines above the first row."""
    candidates: list[tuple[bool, bool, int, tuple[list[str], str, int]]] = []  # the best is the greatest
    widest = 0
    for index, line in lines:
        splits = {each: _parse([line[:PIECE]], each, strict=False) for each in SEPARATORS}
        separator = max(splits, key=lambda each: (any(map(knows, splits[each])), len(splits[each])))
        cells = [cell.strip() for cell in splits[separator]]
        is_known = any(map(knows, cells))
        if _filled(cells) > widest:  # what stands above a header is narrower
            widest = _filled(cells)
            is_names = all(map(_may_be_name, cells))
            if (is_names and (is_known or widest > 1)) or (is_known and not candidates):
                candidates.append((is_known, len(cells) > 1, widest, (cells, separator, index + 1)))
            elif len(cells) > 1 and candidates:  # a row of data
                break
    if candidates:
        cells, separator, above = max(candidates, key=lambda each: each[:3])[3]
        return cells, separator if len(cells) > 1 else NO_SEPARATOR, above
    if lines and any(len(_parse([lines[0][1][:PIECE]], each, strict=False)) > 1 for each in SEPARATORS):
        raise InputError(f"{name} has several columns and no header. Add a first line that names one of them text.")
    first, *rest = [line.strip() for _, line in lines] or [""]
    if rest and [_is_one_word(line) for line in (first, rest[0])] == [True, False]:
        return [first], NO_SEPARATOR, lines[0][0] + 1
    return [""], NO_SEPARATOR, 0  # one column, whose first row is text


def _is_one_word(line: str) -> bool:
    return line.isascii() and line.isidentifier()


def _may_be_name(cell: str) -> bool:
    return len(cell) <= MAX_NAME and len(cell.split()) <= MAX_NAME_WORDS and (not cell or any(map(str.isalpha, cell)))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
