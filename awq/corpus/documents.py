"""What the rows of a table mean: each is a text, a chat or token ids."""

import logging
import operator
import reprlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from awq.corpus import chats, columns
from awq.corpus.chats import Chat
from awq.corpus.values import cell, is_blank, native, parsed, plain
from awq.errors import InputError
from awq.support.messages import get_logger

logger = get_logger(__name__)

PIECE = 2**13  # characters read at a time
MAX_ROW = 2**26  # characters of one row in a file
SEPARATOR = "\n\n"  # after each text, where several are packed
SURVEYED_ROWS, SURVEYED_PROSE = 200, 2**18  # at most, to choose a table's column by
PATIENCE = 100  # rows without a known column, before a source that has given nothing is refused
PARAGRAPH = 100  # letters; a skipped row with less prose is taken for a note, such as a scraper's error
MAX_LOST = 0.05  # share of the rows that may be skipped although they hold a paragraph


@dataclass(frozen=True)
class Text:
    pieces: Iterable[str]  # lazy, as a text can be a whole file; use them before asking for the next document


Document = Text | Chat | list[int]
Row = tuple[str, Any]  # where it is, for messages, and its value
Rows = Generator[Row, None, None]


def numbered(unit: str, name: str, values: Iterable[Any], first: int = 1) -> Rows:
    for number, value in enumerate(values, first):
        yield f"{unit} {number} of {name}", value


def row_too_long(place: str, advice: str = "Split it up") -> InputError:
    return InputError(f"awq reads rows of up to {MAX_ROW:,} characters, and {place} has more. {advice}.")


@dataclass
class _Tally:
    used: int = 0
    skipped: int = 0
    lost: int = 0  # those of the skipped that hold a paragraph
    first_skipped: InputError | None = None
    first_lost: InputError | None = None


class Interpreter:
    """Turns rows into documents. Blank rows are skipped; any other row that gives nothing is reported."""

    def __init__(self, text_column: str | None) -> None:
        # Scripts pass the default name without meaning it, so that one holds only where there is such a column.
        self._prefers_default = text_column is not None and plain(text_column) == columns.DEFAULT_COLUMN
        self._column = None if self._prefers_default else text_column
        self._choices: dict[tuple[str, ...], str | None] = {}  # by a table's columns
        self._said: set[str] = set()

    def knows(self, column: str) -> bool:
        return plain(column) in (columns.KNOWN_COLUMNS if self._column is None else [plain(self._column)])

    def needed(self, names: Sequence[str]) -> list[str]:
        """The columns of a table that are worth reading."""
        if self._column is None or not any(map(self.knows, names)):
            return list(names)
        return [name for name in names if self.knows(name) or plain(name) in columns.ADDING_COLUMNS]

    def documents(self, name: str, tables: Iterable[Rows]) -> Generator[Document, None, None]:
        tally = _Tally()
        for rows in tables:
            with closing(rows):
                yield from self._table(rows, tally)
        if not tally.used:
            raise tally.first_skipped or InputError(f"{name} is empty. Give some pages of text.")
        if self._column is None and tally.lost > max(1, MAX_LOST * tally.used):
            raise InputError(
                f"{tally.lost:,} rows of {name} hold text under other names than the rest. {tally.first_lost}"
            )

    def _table(self, rows: Iterator[Row], tally: _Tally) -> Iterator[Document]:
        chosen, is_surveyed = None, False
        while (row := next(rows, None)) is not None:
            place, value = row
            try:
                if isinstance(value, Mapping) and value and not is_surveyed:
                    chosen, ahead = self._choose(row, rows)
                    rows, is_surveyed = chain(ahead, rows), True
                yield from self._read(
                    self._select(value, chosen) if isinstance(value, Mapping) else value, place, tally
                )
            except _NoColumn:
                self._skip(place, value, tally)
            except (TypeError, RecursionError) as error:
                raise InputError(
                    f"Can't use {place}: it holds {reprlib.repr(value)}. Give a string, a list of token ids, "
                    "or a list of messages that each have a role and a content."
                ) from error
            if tally.used and tally.first_skipped:
                self._say_once("skipped", f"Some rows are skipped. {tally.first_skipped}", logging.WARNING)

    def _skip(self, place: str, row: Mapping[Any, Any], tally: _Tally) -> None:
        error = columns.no_column(place, self._column, row)
        tally.skipped, tally.first_skipped = tally.skipped + 1, tally.first_skipped or error
        if columns.prose(row) >= PARAGRAPH:
            tally.lost, tally.first_lost = tally.lost + 1, tally.first_lost or error
        if not tally.used and tally.skipped == PATIENCE:
            raise tally.first_skipped

    def _choose(self, first: Row, rest: Iterator[Row]) -> tuple[str | None, list[Row]]:
        """The column that stands before the usual names, if any, and the rows that were read to find it."""
        if self._column is not None:
            return plain(self._column), []
        if (names := tuple(map(plain, first[1]))) in self._choices:
            return self._choices[names], []
        rows, amount = [first], columns.prose(first[1])
        while len(rows) < SURVEYED_ROWS and amount < SURVEYED_PROSE and (row := next(rest, None)) is not None:
            rows.append(row)
            amount += columns.prose(row[1])
        surveyed = [_fields(value) for _, value in rows if isinstance(value, Mapping)]
        is_default = self._prefers_default and any(columns.DEFAULT_COLUMN in row for row in surveyed)
        self._choices[names] = chosen = None if is_default else columns.by_content(surveyed, first[0])
        used = [chosen] if chosen else next(filter(None, ([*chain(*columns.by_name(row))] for row in surveyed)), [])
        if listed := " and ".join(f"{name!r:.40}" for name in used):
            self._say_once(listed, f"Reading {listed} from {first[0]} on.", logging.INFO)
        return chosen, rows[1:]

    def _say_once(self, subject: str, message: str, level: int) -> None:
        if subject not in self._said:
            self._said.add(subject)
            logger.log(level, "%s", message)

    def _read(self, value: Any, place: str, tally: _Tally) -> Iterator[Document]:
        value = native(value)
        document: Document | None = None
        if isinstance(value, str):
            document = Text([value.strip() + SEPARATOR]) if not is_blank(value) else None
        elif isinstance(value, Text | Chat):
            document = value
            if self._column is not None and isinstance(value, Text):
                self._say_once(
                    "plain",
                    f"{place} is read as plain text, so the column {self._column!r} is ignored.",
                    logging.WARNING,
                )
        elif is_blank(value):
            return
        elif not isinstance(value, Sequence | Mapping):
            raise TypeError
        elif chats.is_chat(value):
            document = chats.read_chat(value)
        elif isinstance(value, Sequence) and isinstance(native(value[0]), int):
            document = [operator.index(token) for token in value]
        else:
            items = [value] if isinstance(value, Mapping) else value
            yield from self._table(((place, item) for item in items), tally)
        if document is not None:
            tally.used += 1
            yield document

    def _select(self, cells: Mapping[Any, Any], chosen: str | None) -> Any:
        """The part of a row that is its document."""
        row = _fields(cells)
        if chosen is not None and any(plain(name) == chosen for name in cells):
            return _whole(row.get(chosen), row)
        names, answers = columns.by_name(row) if self._column is None else ([], [])
        if answers:
            return _exchange([row[name] for name in names], row[answers[0]], row)
        if names and names[0] in columns.LIST_COLUMNS and chats.has_roles(turns := parsed(row[names[0]])):
            return _chat(turns, row)
        # A `value` or a `code` without prose doesn't stand in for a text that is missing or blank.
        if names and (len(row) < len(cells) or chosen) and not any(columns.prose(row[name]) for name in names):
            if chosen:
                raise _NoColumn
            if names[0] not in (*columns.LIST_COLUMNS, *columns.by_name(dict.fromkeys(map(plain, cells)))[0]):
                return None
        if names:
            return _whole(row[names[0]], row) if len(names) == 1 else [cell(row[name]) for name in names]
        if not row or any(map(self.knows, cells)):
            return None
        if len(tables := [value for value in row.values() if columns.is_table(value)]) == 1:
            return _whole(tables[0], row)  # such as {"version": 1, "data": [rows]}
        if self._column is not None or len(cells) > 1 or not isinstance(only := next(iter(row.values())), str | list):
            raise _NoColumn
        return only


class _NoColumn(Exception):
    """A row has none of the known columns."""


def _fields(cells: Mapping[Any, Any]) -> dict[str, Any]:
    return {plain(name): value for name, each in cells.items() if not is_blank(value := native(each))}


def _whole(value: Any, row: columns.Fields) -> Any:
    """One column's document, with what the others add to it. A table may hold messages or ids as a string."""
    is_list = isinstance(value, str) and value.lstrip().startswith("[") and value is not row.get(columns.DEFAULT_COLUMN)
    found = parsed(value) if is_list else value
    if chats.is_chat(found):
        return _chat(found, row)
    if isinstance(found, list) and found and isinstance(found[0], int if is_list else int | list):
        return _unpadded(found, parsed(row.get(columns.MASK_COLUMN)))
    return cell(value)


def _exchange(questions: list[Any], answer: Any, row: columns.Fields) -> Chat | None:
    asked, answered = _turns("user", questions), _turns("assistant", [answer])
    earlier = chats.history(row.get(columns.HISTORY_COLUMN))
    return _chat(earlier + (answered if answered[: len(asked)] == asked else asked + answered), row)  # it may be quoted


def _chat(turns: Any, row: columns.Fields) -> Chat | None:
    additions = (columns.SYSTEM_COLUMNS, columns.TOOL_COLUMNS, columns.IMAGE_COLUMNS)
    return chats.read_chat(turns, *(next(filter(None, map(row.get, names)), None) for names in additions))


def _turns(role: str, parts: list[Any]) -> list[Any]:
    """One message from the parts, unless they are messages already."""
    if chats.is_chat(first := parsed(parts[0])):
        return list(first)
    return [{"role": role, "content": SEPARATOR.join(map(chats.text_of, parts))}]


def _unpadded(tokens: Any, mask: Any) -> Any:
    if not (isinstance(tokens, list) and isinstance(mask, list) and 0 < len(mask) == len(tokens)):
        return tokens
    if isinstance(mask[0], list):
        return [_unpadded(*pair) for pair in zip(tokens, mask, strict=True)]
    return [token for token, kept in zip(tokens, mask, strict=True) if kept]
