"""Passages from all over a stream of documents whose length isn't known, kept in bounded memory."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from awq.corpus.chats import Chat
from awq.corpus.documents import PIECE, Document, Text
from awq.corpus.spans import SEED

CHARACTERS_PER_TOKEN = 4  # by which token ids are weighed against text
IMAGE_CHARACTERS = 2048  # and an image, which also bounds the memory that those of a passage take
PARTS = 4  # a long document is cut into parts of at least a passage over this
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")
_LINE_START = re.compile(r"(?<=\n)\S")


class Passage(NamedTuple):
    number: int
    parts: list[tuple[int, str | Chat | list[int]]]  # each with the number of its document


def passages(documents: Iterable[Document], size: int) -> Iterator[Passage]:
    """Passages of at least `size` characters, but for the last.

    They depend on the text alone, not on how it was saved.
    """
    passage, held = Passage(0, []), 0
    for number, document in enumerate(documents):
        for part, characters in _parts(document, size // PARTS):
            passage.parts.append((number, part))
            if (held := held + characters) >= size:
                yield passage
                passage, held = Passage(passage.number + 1, []), 0
    if passage.parts:
        yield passage


def thinned(stream: Iterable[Passage], count: int) -> list[Passage]:
    """All the passages, or from `count` to twice as many: one at random from each run of as many neighbours.

    A passage's luck depends on its number alone. So thinning the result further gives what thinning the stream would.
    """
    stride, kept = 1, dict[int, Passage]()  # by run

    def offer(passage: Passage) -> None:
        run = passage.number // stride
        kept[run] = min(kept.get(run, passage), passage, key=lambda each: _luck(each.number))

    for passage in stream:
        while passage.number >= 2 * count * stride:
            earlier, stride = list(kept.values()), 2 * stride
            kept.clear()
            for each in earlier:
                offer(each)
        offer(passage)
    return list(kept.values())


def _luck(number: int) -> bytes:
    return hashlib.sha256(f"{SEED} {number}".encode()).digest()


def unbroken_runs(kept: Iterable[Passage]) -> Iterator[list[Document]]:
    """The documents of each run of neighbouring passages, with a long one's parts joined again."""
    for _, run in groupby(enumerate(kept), lambda each: each[1].number - each[0]):
        documents: list[Document] = []
        for _, group in groupby((part for _, passage in run for part in passage.parts), lambda part: part[0]):
            parts = [part for _, part in group]
            texts = [part for part in parts if isinstance(part, str)]
            documents += [Text(texts)] if texts else [part for part in parts if not isinstance(part, str)]
        yield documents


def chunks(pieces: Iterable[str], size: int) -> Iterator[str]:
    """A tidy text in parts of `size` to twice as many characters, cut between words if it has any."""
    return _cut(map(_tidy, _cut(pieces, PIECE)), size)


def _parts(document: Document, size: int) -> Iterable[tuple[str | Chat | list[int], int]]:
    if isinstance(document, Text):
        return ((chunk, len(chunk)) for chunk in chunks(document.pieces, size))
    if isinstance(document, Chat):
        sizes = (len(message["content"]) + len(str(message.get("tool_calls", ""))) for message in document.messages)
        return [(document, sum(sizes) + len(str(document.tools)) + IMAGE_CHARACTERS * len(document.images))]
    step = size // CHARACTERS_PER_TOKEN
    slices = (document[start : start + step] for start in range(0, len(document), step))
    return ((ids, len(ids) * CHARACTERS_PER_TOKEN) for ids in slices)


def _cut(pieces: Iterable[str], size: int) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        rest, start = rest + piece, 0
        while len(rest) - start >= 2 * size:
            bounds = start + size, start + 2 * size
            match = _BETWEEN_WORDS.search(rest, *bounds) or _LINE_START.search(rest, *bounds)
            yield rest[start : (start := match.start() if match else start + size)]
        rest = rest[start:]
    if rest:
        yield rest


def _tidy(text: str) -> str:
    """The text without the traces of how it was saved.

    Half a surrogate pair, which JSON allows, would crash a tokenizer.
    """
    text = text.replace("\r\n", "\n").replace("\0", "")
    return text if text.isascii() else unicodedata.normalize("NFC", text.encode("utf-8", "replace").decode())
