"""The user's text, wherever it lies: as a stream of documents from its start, or as passages from all over it."""

import difflib
import math
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from awq.corpus import files, hub
from awq.corpus.documents import SEPARATOR, Document, Interpreter, Rows, numbered
from awq.corpus.folders import data_files, recordings_in
from awq.corpus.passages import Passage, passages, thinned
from awq.corpus.spans import windows
from awq.corpus.splits import DEFAULT_SPLIT, choose_split
from awq.errors import InputError
from awq.support.messages import get_logger

logger = get_logger(__name__)

Data = str | os.PathLike[str] | Iterable[Any]

MAX_INDEXED = 2**17  # items read of a list or a data set that can be indexed
SHORT_ITEM = 32  # characters
# A pipe or a generator may never end. Once it has given enough, it is read up to the first of these limits.
MAX_STREAM_CHARACTERS, MAX_STREAM_ITEMS, MAX_STREAM_SECONDS = 2**30, 2**22, 30
MAX_CHARACTERS = 2**34  # of any other source, since a small compressed file can hold any amount


class Corpus:
    """A file, a folder, a data set on the hub, or an iterable. Making one reads its start, so a bad one fails early."""

    name: str  # for messages
    origin: str  # for others to read: it names nothing private
    paths: Sequence[Path] = ()  # its files on this machine
    recordings: Sequence[Path] = ()  # those with sound, for a speech model

    def __init__(self, data: Data, split: str | None = None, text_column: str | None = None) -> None:
        self.is_cut = False  # whether `spread` had to stop before the end
        self._interpreter = Interpreter(text_column)
        self._tables: Callable[[int | None], Iterable[Rows]]  # given how many characters are enough, or None for all
        is_named = isinstance(data, str | os.PathLike)
        self._is_repeatable = self._open_named(cast(str, data), split) if is_named else self._open_iterable(data, split)
        if self._is_repeatable:
            with closing(self.documents()) as documents:
                next(documents)

    def documents(self) -> Generator[Document, None, None]:
        """The documents from the start, and at least one. Close the iterator to close the file."""
        return self._interpreter.documents(self.name, self._tables(None))

    def spread(self, count: int, size: int) -> tuple[Passage, list[Passage]]:
        """The first passage of `size` characters, and from all over the source `count` or more, or else all."""
        with closing(self._interpreter.documents(self.name, self._tables(2 * count * size))) as documents:
            stream = self._bounded(passages(documents, size), count, size)
            first = next(stream, Passage(0, []))
            kept = thinned(chain([first], stream), count)
        if self.is_cut:
            logger.warning(
                "%s is too long to read to its end, and can't be entered in the middle, so the samples are from its "
                "start. If it is sorted, shuffle it, or give it as plain JSONL, Parquet or many files.",
                self.name,
            )
        return first, kept

    def _bounded(self, stream: Iterator[Passage], count: int, size: int) -> Iterator[Passage]:
        limit = MAX_CHARACTERS if self._is_repeatable else MAX_STREAM_CHARACTERS
        deadline = math.inf if self._is_repeatable else time.monotonic() + MAX_STREAM_SECONDS
        for passage in stream:
            if passage.number >= count and (passage.number * size > limit or time.monotonic() > deadline):
                return self._cut()
            yield passage

    def _cut(self) -> None:
        self.is_cut = True

    def _open_named(self, name: str | os.PathLike[str], split: str | None) -> bool:
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
        if not self.name or not os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
            if not isinstance(name, str) or files.has_known_suffix(path) or not hub.may_be_id(name):
                raise _no_such_path(self.name, path)
            self.origin = "a data set on the hub"
            self._tables = partial(hub.tables, name, hub.open_data_set(name, split), self._cut)
            return True
        self.recordings = recordings_in(path)
        if self.recordings and (path.is_file() or not any(map(files.kind_of, path.rglob("*")))):
            self.origin, self.paths, self._tables = "recordings", self.recordings, self._no_text
            return False
        if path.is_dir():
            self.origin, self.paths, ending = "a folder of files", data_files(path, split), SEPARATOR
        else:
            self._ignore(split)
            self.origin, self.paths, ending = files.describe(path), [path], ""
        self._tables = files.Files(self.paths, self._interpreter, ending, self._cut).tables
        return path.is_dir() or path.is_file()  # a pipe can be read only once

    def _no_text(self, enough: int | None) -> Iterable[Rows]:
        raise InputError(f"{self.name} holds recordings, which only a model that transcribes takes. Give text.")

    def _open_iterable(self, data: Any, split: str | None) -> bool:
        self.name, self.origin = "calib_data", "data given in Python"
        if isinstance(data, Mapping) and data and all(hasattr(part, "column_names") for part in data.values()):
            data = data[choose_split(self.name, list(data), split)]
        else:
            self._ignore(split)
        if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes) or hasattr(data, "columns"):
            raise InputError(
                "calib_data must be a path, a data set, or a list of strings, chats or lists of token ids, "
                f"not a {type(data).__name__}."
            )
        if hasattr(data, "num_shards"):  # a streamed data set
            self._tables = partial(hub.tables, self.name, data, self._cut)
        elif isinstance(data, Sequence) or (hasattr(data, "select") and hasattr(data, "__len__")):
            self._tables = lambda enough: [self._indexed(data, enough)]
            return True
        else:
            self._tables = lambda enough: [self._streamed(data)]
        return False

    def _indexed(self, data: Any, enough: int | None) -> Rows:
        count = len(data)
        for span in windows(count, count if enough is None else max(MAX_INDEXED, enough // SHORT_ITEM)):
            yield from numbered("item", self.name, map(data.__getitem__, span), span.start + 1)

    def _streamed(self, data: Iterable[Any]) -> Rows:
        items = iter(data)
        yield from numbered("item", self.name, islice(items, MAX_STREAM_ITEMS))
        if any(True for _ in islice(items, 1)):
            self._cut()

    def _ignore(self, split: str | None) -> None:
        if split not in (None, DEFAULT_SPLIT):
            logger.warning("%s has no splits, so the split %r is ignored.", self.name, split)


def _no_such_path(name: str, path: Path) -> InputError:
    if "\n" in name or len(name) > 255:
        return InputError(f"There is no file {name!r:.60}. To give the text itself, put it in a list.")
    similar = []
    with suppress(OSError, ValueError):
        similar = difflib.get_close_matches(path.name, [entry.name for entry in path.parent.iterdir()], 1, 0.8)
    advice = "Check the path; a data set on the hub is named as owner/name."
    return InputError(
        f"There is no file or folder {name or repr(name)}. "
        + (f"Did you mean {path.parent / similar[0]}?" if similar else advice)
    )
