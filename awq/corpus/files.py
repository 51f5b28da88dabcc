"""Rows from local files, by their suffixes. Nothing here uses the network."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, TextIO, TypeVar, cast

from awq.corpus.arrow_rows import arrow_rows
from awq.corpus.csv_rows import csv_rows
from awq.corpus.documents import MAX_ROW, PIECE, SEPARATOR, Interpreter, Row, Rows, Text, row_too_long
from awq.corpus.json_rows import json_line, json_rows
from awq.corpus.spans import MIN_PARTS, shares, windows
from awq.errors import InputError
from awq.support.extras import require
from awq.support.messages import summary

T = TypeVar("T")

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "CSV"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    ".arrow": "Arrow",
}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
MAX_SAMPLED = 2**26  # bytes read of a source that can be entered anywhere
MAX_IN_ORDER = 2**31  # bytes read of one with a large file that can be read only from its start
SMALL_FILE = 2**17  # bytes; such a file is read whole or not at all, as a row is
# What a binary file decodes to, or UTF-16 whose start doesn't show it: control codes, or line feeds with swapped bytes.
NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1a\u0a00]")
MAX_NOT_TEXT = 0.01  # share of the characters
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # of a character in UTF-8


def has_known_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*KINDS, *COMPRESSIONS)


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def kind_of(path: Path) -> str | None:
    return KINDS.get(uncompressed(path).suffix.lower())


def describe(path: Path) -> str:
    kind = kind_of(path)
    return "a file" if kind is None else "an Arrow file" if kind == "Arrow" else f"a {kind} file"


class Files:
    """Files that count as one source, end to end."""

    def __init__(
        self, paths: Sequence[Path], interpreter: Interpreter, ending: str, on_cut: Callable[[], None]
    ) -> None:
        self._paths, self._interpreter, self._on_cut = paths, interpreter, on_cut
        self._ending = ending  # of each plain text

    def tables(self, enough: int | None) -> Iterator[Rows]:
        """One for each file. With `enough`, a large source gives at least so many bytes, from all over it."""
        sizes = [path.stat().st_size for path in self._paths]
        total = limit = sum(sizes)
        if enough is not None and total > MAX_SAMPLED:
            large = (path for path, size in zip(self._paths, sizes, strict=True) if size > total // MIN_PARTS)
            limit = max(enough, MAX_SAMPLED if all(map(_can_enter, large)) else MAX_IN_ORDER)
        owed = 0  # bytes that the spans cover of small files, less those that were read
        for path, size, spans in zip(self._paths, sizes, shares(windows(total, limit), sizes), strict=True):
            if (covered := sum(map(len, spans))) == size:
                yield self._rows(path, None, total)
            elif size > SMALL_FILE and spans:
                yield self._rows(path, spans, total)
            elif 2 * (owed := owed + covered) >= size:
                owed -= size
                yield self._rows(path, None, total)

    def _rows(self, path: Path, spans: list[range] | None, total: int) -> Rows:
        kind, name = kind_of(path), str(path)
        with _explaining_failure(path), path.open("rb") as raw:
            if kind in ("Parquet", "Arrow"):
                yield from arrow_rows(raw, path, kind == "Parquet", self._interpreter, spans, total)
                return
            file, kind = _as_text(raw, path)
            if spans is not None and _can_enter(path):
                yield from (_lines_in if kind == "JSON" else _texts_in)(raw, spans, name)
                return
            share = None if spans is None else sum(map(len, spans))
            on_cut = self._on_cut if path.stat().st_size > total // MIN_PARTS else lambda: None
            if kind == "JSON":
                yield from _within(share, raw, json_rows(file, name), on_cut)
            elif kind == "CSV":
                yield from _within(share, raw, csv_rows(file, name, self._interpreter.knows), on_cut)
            elif first := next(pieces := _within(share, raw, _text_pieces(file, path), on_cut), ""):
                yield name, Text(chain([first], pieces, [self._ending]))


def _within(share: int | None, raw: IO[bytes], items: Iterable[T], on_cut: Callable[[], None]) -> Iterator[T]:
    """The items from about `share` bytes of the file, or all for None."""
    end = None
    for item in items:
        yield item
        if share is not None and raw.tell() > (end := end or raw.tell() + share):  # buffers read ahead
            return on_cut()


def _as_text(raw: IO[bytes], path: Path) -> tuple[io.TextIOWrapper, str]:
    """The file's text, and its kind. If its suffix is unknown, as a pipe's is, its start decides."""
    suffix, file = path.suffix.lower(), cast(Any, raw)
    if suffix == ".zst":
        file = io.BufferedReader(require("zstandard", f"Reading {path}").open(raw))
    elif suffix in COMPRESSIONS:
        file = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}[suffix](raw)  # type: ignore[operator]
    encoding = json.detect_encoding(start := file.peek(PIECE)[:PIECE])
    opening = start.decode(encoding, "ignore")
    if len(NOT_TEXT.findall(opening)) > MAX_NOT_TEXT * len(opening):
        raise UnicodeError
    is_json = re.match(r'[\s\[]*\{\s*"', opening) and kind_of(path) is None
    return io.TextIOWrapper(file, encoding), "JSON" if is_json else kind_of(path) or "text"


def _can_enter(path: Path) -> bool:
    """Whether reading can begin at any byte: the middle of a quoted field or an indented value can't be told."""
    if kind_of(path) in ("Parquet", "Arrow") or path != uncompressed(path):
        return kind_of(path) in ("Parquet", "Arrow")
    with _explaining_failure(path), path.open("rb") as raw:
        file, kind = _as_text(raw, path)
        if kind == "CSV" or not file.encoding.startswith("utf-8"):
            return False
        try:
            return (
                kind == "text"
                or json_line(file.readline(min(MAX_ROW, path.stat().st_size // MIN_PARTS)), "") is not None
            )
        except InputError:
            return False


def _lines_in(raw: IO[bytes], spans: Sequence[range], name: str) -> Iterator[Row]:
    """The rows that start in each span."""
    for span in spans:
        raw.seek(max(span.start - 1, 0))
        if span.start:
            raw.readline(len(span) + 1)
        while (start := raw.tell()) < span.stop and (line := raw.readline(MAX_ROW + 1)):
            place = f"the line at byte {start:,} of {name}"
            if len(line) > MAX_ROW:
                raise row_too_long(place)
            yield place, json_line(line.decode("utf-8-sig"), place)


def _texts_in(raw: IO[bytes], spans: Sequence[range], name: str) -> Iterator[Row]:
    for span in spans:
        raw.seek(span.start)
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(raw.read(len(span)).lstrip(_CONTINUATIONS))
        yield name, Text([text, SEPARATOR])


def _text_pieces(file: TextIO, path: Path) -> Iterator[str]:
    """The text as it is, less the blank lines at its end."""
    blank: list[str] = []
    with _explaining_failure(path):
        while piece := file.read(PIECE):
            if "\0\0" in piece:
                raise UnicodeError
            if filled := piece.rstrip():
                yield "".join(blank) + filled
                blank.clear()
            blank.append(piece[len(filled) :])


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{path} isn't UTF-8 text, or UTF-16 with a BOM. Save it in UTF-8, as plain text, JSONL or CSV, "
            "or give a .parquet file."
        ) from error
    except Exception as error:
        is_optional = any(kind.__name__ in ("ZstdError", "ArrowException") for kind in type(error).__mro__)
        if not isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError) and not is_optional:
            raise
        raise InputError(f"Can't read {path}: {summary(error)}. Check the file, or copy it again.") from error
