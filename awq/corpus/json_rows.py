"""JSON values as they come: one a line, in one array, indented over many lines, or as pandas writes a table.

The standard decoder reads each row. Streaming parsers refuse the NaN that Python writes, and name no line.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from awq.corpus.chats import is_chat, is_message
from awq.corpus.columns import KNOWN_COLUMNS
from awq.corpus.documents import MAX_ROW, PIECE, Row, numbered, row_too_long
from awq.corpus.values import plain
from awq.errors import InputError

# The brackets of an array that was stepped into end up between rows, and so does the BOM of a file joined on by `cat`.
BETWEEN_ROWS = re.compile(r"[\s,\]\ufeff]*")
BETWEEN_ITEMS = re.compile(r"[\s,:]*")
DECODER = json.JSONDecoder(strict=False)  # people leave tabs and line breaks in strings
LONGEST_WORD = len("-Infinity")  # an error this near the end of what was read may be where that was cut
ADVICE = "Write one row a line, as pandas does with orient='records' and lines=True"


class _TooLong(Exception):
    """A value has more characters than were allowed for it."""


class _Scanner:
    """A window on a file, which moves from one value to the next."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._buffer, self._start, self._line, self._ended = "", 0, 1, False

    @property
    def place(self) -> str:
        return f"line {self._line} of {self._name}"

    def skip(self, gap: re.Pattern[str]) -> str:
        """Skip a gap, and return the character after it, or nothing at the end."""
        while True:
            self._fill(PIECE)
            match = gap.match(self._buffer, self._start)
            self.advance(match.end() - self._start if match else 0)
            if self._start < len(self._buffer) or self._ended:
                return self._buffer[self._start : self._start + 1]

    def advance(self, count: int) -> None:
        self._line += self._buffer.count("\n", self._start, self._start + count)
        self._start += count

    def take(self, limit: int) -> Any:
        value, length = self._decode(0, limit)
        self.advance(length)
        return value

    def opens_one_row(self) -> bool:
        """Whether the array that starts here is a chat or token ids, and not a list of rows."""
        self._fill(PIECE)
        rest = self._buffer[self._start + 1 : self._start + PIECE]
        first = rest.lstrip()
        if first.startswith("{"):
            return is_message(self._decode(1 + len(rest) - len(first), MAX_ROW)[0])
        return first[:1].isdigit() or first.startswith("-")

    def _decode(self, offset: int, limit: int) -> tuple[Any, int]:
        while True:
            held = len(self._buffer) - self._start
            try:
                value, end = DECODER.raw_decode(self._buffer, self._start + offset)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is nested too deeply or holds too long a number").removesuffix(" at")
                position = getattr(error, "pos", self._start)
                is_cut = reason.startswith("Unterminated") or position >= len(self._buffer) - LONGEST_WORD
                if self._ended or not is_cut:
                    line = self._line + self._buffer.count("\n", self._start, position)
                    raise InputError(
                        f"Line {line} of {self._name} isn't valid JSON ({reason}). Repair or remove it."
                    ) from error
                if held >= limit:
                    raise _TooLong from None
                self._fill(min(4 * held, limit))
            else:
                return value, end - self._start

    def _fill(self, wanted: int) -> None:
        if not self._ended and (held := len(self._buffer) - self._start) < wanted:
            more = self._file.read(max(wanted - held, 8 * PIECE))
            self._buffer, self._start, self._ended = self._buffer[self._start :] + more, 0, not more


def json_rows(file: TextIO, name: str) -> Iterator[Row]:
    scanner, is_first = _Scanner(file, name), True
    try:
        while opening := scanner.skip(BETWEEN_ROWS):
            place = scanner.place
            if opening == "[" and not scanner.opens_one_row():
                scanner.advance(1)
            elif (value := _take_unless_huge(scanner, opening == "{" and is_first)) is _TooLong:
                yield from _rows_of_huge_object(scanner)
            elif is_first and not scanner.skip(BETWEEN_ROWS) and (rows := _frame_rows(value)) is not None:
                yield from numbered("row", name, rows)
            else:
                yield place, value
            is_first = False
    except _TooLong:
        raise row_too_long(scanner.place, ADVICE) from None


def json_line(line: str, place: str) -> Any:
    try:
        return DECODER.decode(line.strip().strip("\ufeff,") or "null")
    except (ValueError, RecursionError) as error:
        raise InputError(f"Can't read {place}: it isn't valid JSON. Repair or remove it.") from error


def _take_unless_huge(scanner: _Scanner, may_be_huge: bool) -> Any:
    try:
        return scanner.take(MAX_ROW)
    except _TooLong:
        if not may_be_huge:
            raise
    return _TooLong


def _rows_of_huge_object(scanner: _Scanner) -> Iterator[Row]:
    """Such as {"version": 1, "data": [rows]}. What is small beside the rows is about them."""
    scanner.advance(1)
    while (opening := scanner.skip(BETWEEN_ITEMS)) != "}":
        try:
            scanner.take(PIECE)
            continue
        except _TooLong:
            if opening != "[":
                raise
        scanner.advance(1)
        while scanner.skip(BETWEEN_ITEMS) != "]":
            place = scanner.place
            if not isinstance(row := scanner.take(MAX_ROW), dict):  # one of several columns, perhaps
                raise _TooLong
            yield place, row
        scanner.advance(1)
    scanner.advance(1)


def _frame_rows(value: Any) -> list[Any] | None:
    """The rows of a whole table in one object, in any of pandas' layouts. None for any other value."""
    if not isinstance(value, dict) or not value:
        return None
    cells = list(value.values())
    if {"columns", "data"} <= value.keys() <= {"columns", "data", "index"}:
        if all(isinstance(each, list) for each in cells) and all(isinstance(row, list) for row in value["data"]):
            return [dict(zip(map(str, value["columns"]), row, strict=False)) for row in value["data"]]
        return None
    if all(map(str.isdecimal, value)):  # by index
        return cells
    if all(isinstance(each, dict) and each.keys() == cells[0].keys() for each in cells):
        if all(map(str.isdecimal, cells[0])) or any(plain(name) in KNOWN_COLUMNS for name in value):  # by column
            return [{name: column[index] for name, column in value.items()} for index in cells[0]]
        return cells
    is_by_column = all(isinstance(each, list) and len(each) == len(cells[0]) and not is_chat(each) for each in cells)
    if is_by_column and any(isinstance(each, str) for column in cells for each in column[:1]):
        return [dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)]
    return None
