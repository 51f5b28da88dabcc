"""JSON values as they come: one a line, in one array, or indented over many lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from awq.corpus.documents import CONTENT_KEYS, MAX_ROW, PIECE, ROLE_KEYS, Row, row_too_long
from awq.errors import InputError

# The brackets of an array that was stepped into end up between rows, and so does the BOM of a file joined on by `cat`.
BETWEEN_ROWS = re.compile(r"[\s,\]\ufeff]*")
ARRAY_OF_ROWS = re.compile(rf'\[\s*(["\[]|\{{\s*"(?!({"|".join(ROLE_KEYS + CONTENT_KEYS)})")\w)', re.IGNORECASE)
STRING_OR_MARK = re.compile(r'"[^"\\]*(?:\\(?:u[0-9a-fA-F]{4}|[^u])[^"\\]*)*(?P<closed>")?|[\[\]{},:]')
DECODER = json.JSONDecoder(strict=False)  # people leave tabs and line breaks in strings


def json_rows(file: TextIO, name: str) -> Iterator[Row]:
    buffer, start, line = "", 0, 1
    ended, wanted = False, PIECE

    def advance(position: int) -> None:
        nonlocal start, line
        start, line = position, line + buffer.count("\n", start, position)

    while True:
        if not ended and len(buffer) - start < wanted:
            more = file.read(wanted)
            buffer, start, ended = buffer[start:] + more, 0, not more
        gap = BETWEEN_ROWS.match(buffer, start)
        if gap and gap.end() > start:
            advance(gap.end())
        elif start == len(buffer):
            return
        elif ARRAY_OF_ROWS.match(buffer, start):
            advance(start + 1)
        else:
            place = f"line {line} of {name}"
            try:
                value, end = DECODER.raw_decode(buffer, start)
            except (ValueError, RecursionError) as error:
                if not ended and len(buffer) - start < MAX_ROW:
                    wanted = len(buffer) - start + 1
                    continue
                invalid = _invalid(name, error, line + buffer.count("\n", start, getattr(error, "pos", start)))
                if ended:
                    raise invalid from error
                yield place, _beginning(buffer[start : start + MAX_ROW], invalid)
                raise row_too_long(place) from None
            yield place, value
            advance(end)
            wanted = PIECE


def _invalid(name: str, error: Exception, line: int) -> InputError:
    reason = getattr(error, "msg", "it is nested too deeply or holds too long a number").removesuffix(" at")
    return InputError(f"Line {line} of {name} isn't valid JSON ({reason}). Repair or remove it.")


def _beginning(text: str, invalid: InputError) -> Any:
    """The value that `text` is the start of, as far as it goes."""
    closers, previous = "", ""  # innermost first
    end, ending = 0, ""
    for match in STRING_OR_MARK.finditer(text):
        mark = text[match.start()]
        if mark in "[{":
            closers = ("]" if mark == "[" else "}") + closers
        elif mark in "]}":
            closers = closers[1:]
        elif mark == ",":
            end, ending = match.start(), closers
        elif mark == '"' and not match["closed"] and (previous == ":" or not closers.startswith("}")):
            end, ending = match.end(), '"' + closers
        if len(closers) > PIECE:
            raise invalid
        previous = mark
    try:
        return DECODER.decode(text[:end] + ending)
    except (ValueError, RecursionError):
        raise invalid from None
