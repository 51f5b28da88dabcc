"""Rows from local files and folders, by their suffixes. Nothing here uses the network."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from awq.corpus.csv_rows import csv_rows
from awq.corpus.documents import PIECE, SEPARATOR, Interpreter, Row, Text, numbered
from awq.corpus.extras import require
from awq.corpus.json_rows import json_rows
from awq.corpus.splits import DEFAULT_SPLIT, USUAL_NAMES, choose_split, usual_name
from awq.errors import InputError
from awq.messages import summary

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "CSV"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    ".arrow": "Arrow",
}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\..*)?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
TABLE_ROWS = 64  # decoded at a time
TABLE_BUFFER = 2**20  # bytes; without one, a Parquet column is read whole


def has_known_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*KINDS, *COMPRESSIONS)


def describe(path: Path) -> str:
    kind = _kind(path)
    return "a file" if kind is None else "an Arrow file" if kind == "Arrow" else f"a {kind} file"


def data_files(folder: Path, split: str | None) -> list[Path]:
    """A folder's tables, or else its texts. Where their paths name splits, those of one split."""
    if (folder / "config.json").is_file() and any(any(folder.glob(weights)) for weights in ("*.safetensors", "*.bin")):
        raise InputError(f"{folder} holds a model, not text. Give a file of text, or a folder of such files.")
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if _kind(path)
        and not ABOUT_THE_DATA.fullmatch(path.name)
        and not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
        and path.is_file()
    ]
    found = [path for path in found if _kind(path) != "text"] or found
    if not found:
        raise InputError(f"The folder {folder} holds no text, JSON, CSV, Parquet or Arrow file. Give one that does.")
    wanted = usual_name(split or DEFAULT_SPLIT)
    splits: dict[str, list[Path]] = {}
    for path in found:
        relative = path.relative_to(folder).as_posix().lower()
        named = (
            word for word in (wanted, *USUAL_NAMES) if re.search(rf"(^|[/._-]){re.escape(word)}[\d/._-]", relative)
        )
        splits.setdefault(usual_name(next(named, DEFAULT_SPLIT)), []).append(path)
    return splits[choose_split(str(folder), list(splits), split)]


def folder_rows(paths: Sequence[Path], interpreter: Interpreter) -> Iterator[Row]:
    for path in paths:
        for place, value in file_rows(path, interpreter):
            yield place, Text(chain(value.pieces, [SEPARATOR])) if isinstance(value, Text) else value


def file_rows(path: Path, interpreter: Interpreter) -> Iterator[Row]:
    """A file of an unknown suffix is plain text; with none, as a pipe has, its start decides."""
    kind = _kind(path)
    if kind in ("Parquet", "Arrow"):
        yield from numbered("row", str(path), _table_rows(path, kind, interpreter))
        return
    with _explaining_failure(path), _open(path) as raw:
        start = raw.peek(PIECE)
        encoding = json.detect_encoding(start[:4])
        if not path.suffix and re.match(r'[\s\[]*\{\s*"', start.decode(encoding, "ignore")):
            kind = "JSON"
        with io.TextIOWrapper(raw, encoding) as file:
            if kind == "JSON":
                yield from json_rows(file, str(path))
            elif kind == "CSV":
                yield from csv_rows(file, str(path), interpreter)
            elif first := next(pieces := _text_pieces(file, path), ""):
                yield str(path), Text(chain([first], pieces))


def _kind(path: Path) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return KINDS.get(inner.suffix.lower())


def _open(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".zst":
        return io.BufferedReader(require("zstandard", f"Reading {path}").open(path))
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    return openers.get(suffix, open)(path, "rb")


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


def _table_rows(path: Path, kind: str, interpreter: Interpreter) -> Iterator[dict[str, Any]]:
    arrow = require("pyarrow", f"Reading {path}")
    with _explaining_failure(path, arrow.ArrowException), path.open("rb") as file:
        if kind == "Parquet":
            parquet = require("pyarrow.parquet", f"Reading {path}")
            table = parquet.ParquetFile(file, buffer_size=TABLE_BUFFER, pre_buffer=False)
            columns = interpreter.needed(table.schema_arrow.names)
            batches = table.iter_batches(TABLE_ROWS, columns=columns, use_threads=False)
        elif file.peek().startswith(b"ARROW1"):
            table = arrow.ipc.open_file(arrow.memory_map(str(path)))
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(arrow.memory_map(str(path)))
        for batch in batches:
            for start in range(0, len(batch), TABLE_ROWS):
                yield from batch.slice(start, TABLE_ROWS).select(interpreter.needed(batch.schema.names)).to_pylist()


@contextmanager
def _explaining_failure(path: Path, *others: type[Exception]) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{path} isn't UTF-8 text. Save it in UTF-8, as plain text, JSONL or CSV, or give a .parquet file."
        ) from error
    except Exception as error:
        known: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError, *others)
        if not isinstance(error, known) and type(error).__name__ != "ZstdError":
            raise
        raise InputError(f"Can't read {path}: {summary(error)}. Check the file, or copy it again.") from error
