"""Replacing the checkpoint in a folder that also holds the user's files, which never move.

The old weights leave first and the new ones come last, so at no moment does a mixture of the two load. The swap is
listed before it starts, and one that didn't finish is undone.
"""

import filecmp
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

from awq.checkpoint.card import read_card
from awq.checkpoint.files import (
    CARD,
    CONFIG,
    GENERATION_CONFIG,
    INDEX_SUFFIX,
    MODEL_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    matches,
    read_json,
)
from awq.checkpoint.tensors import file_digest
from awq.checkpoint.writer import write_json
from awq.errors import CheckpointError
from awq.support.messages import get_logger

logger = get_logger(__name__)

CHECKPOINT_FILES = (*MODEL_FILES, GENERATION_CONFIG, *TOKENIZER_FILES)  # always replaced
MANIFEST = ".awq-files.json"  # the SHA-256 of each other file that came with the checkpoint, and so may go with it
_INCOMING = "incoming.json"
_ENTRY_POINTS = [name + suffix for name in WEIGHT_FILES for suffix in ("", INDEX_SUFFIX)]


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def free_name(name: str, tag: str, *folders: Path) -> str:
    """`notes.tag.txt`, or `notes.tag2.txt` if one of the folders has that."""
    path = PurePosixPath(name)
    names = (str(path.with_name(f"{path.stem}.{tag}{n if n > 1 else ''}{path.suffix}")) for n in count(1))
    return next(name for name in names if not any(os.path.lexists(folder / name) for folder in folders))


def prepare(new: Path, folder: Path, keeps_tokenizer: bool) -> list[str]:
    """Fit the checkpoint in `new` around the user's files in `folder`. Returns the files that it replaces there."""
    outgoing = [] if keeps_tokenizer else list(_replaceable(folder))
    card = read_card(folder / CARD)
    if card is not None and card.is_sealed:
        outgoing.append(CARD)
    for name in files_in(new):
        if name in outgoing or not os.path.lexists(folder / name):
            continue
        if keeps_tokenizer or ((folder / name).is_file() and filecmp.cmp(new / name, folder / name, shallow=False)):
            (new / name).unlink()
        else:
            (new / name).rename(new / (aside := _aside(name, new, folder, outgoing)))
            logger.warning("Kept the %s that was there, and wrote the checkpoint's own as %s.", name, aside)
    if copied := [name for name in files_in(new) if not matches(name, (*CHECKPOINT_FILES, CARD))]:
        write_json(new / MANIFEST, {name: file_digest(new / name) for name in copied})

    if card is not None and card.is_sealed and not card.is_intact:
        shutil.copyfile(folder / CARD, new / (aside := free_name(CARD, "edited", new, folder)))
        logger.warning("The edited %s describes the old weights, so it is now %s.", CARD, aside)
    elif card is not None and card.notes.strip() and card.notes != getattr(read_card(new / CARD), "notes", None):
        with (new / CARD).open("ab") as file:
            file.write(card.notes.encode())
    return outgoing


def swap(new: Path, folder: Path, old: Path, outgoing: Iterable[str]) -> None:
    """Afterwards `old` holds the outgoing files. If this is interrupted, call `undo`."""
    incoming = _in_order(files_in(new))
    (old / "files").mkdir(parents=True)
    (old / "unfinished").write_text(json.dumps({"files": incoming}), encoding="utf-8")
    (old / "unfinished").rename(old / _INCOMING)
    _move(reversed(_in_order(outgoing)), folder, old / "files")
    _move(incoming, new, folder)
    (old / _INCOMING).unlink()


def undo(new: Path, folder: Path, old: Path) -> None:
    """Put back the old checkpoint, if a swap didn't finish. This may be interrupted too."""
    if (old / _INCOMING).exists():
        arrived = [name for name in read_json(old / _INCOMING)["files"] if not (new / name).exists()]
        _move([name for name in reversed(arrived) if (folder / name).exists()], folder, new)
        _move(_in_order(files_in(old / "files")), old / "files", folder)
        (old / _INCOMING).unlink()


def _replaceable(folder: Path) -> Iterator[str]:
    for pattern in (*CHECKPOINT_FILES, MANIFEST):
        yield from (path.relative_to(folder).as_posix() for path in folder.glob(pattern) if not path.is_dir())
    with suppress(CheckpointError):  # without a manifest, all other files count as the user's
        digests = read_json(folder / MANIFEST)
        listed = (name for name in files_in(folder) if name in digests and (folder / name).is_file())
        yield from (name for name in listed if file_digest(folder / name) == digests[name])


def _aside(name: str, new: Path, folder: Path, outgoing: list[str]) -> str:
    """The name from an earlier overwrite serves again."""
    return usual if (usual := free_name(name, "new", new)) in outgoing else free_name(name, "new", new, folder)


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (name in _ENTRY_POINTS, name != CONFIG, name))


def _move(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(destination / name)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it holds more
                (source / parent).rmdir()
