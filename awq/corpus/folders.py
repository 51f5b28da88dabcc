"""Which files of a folder are its data."""

import re
from pathlib import Path

from awq.corpus.files import kind_of, uncompressed
from awq.corpus.splits import DEFAULT_SPLIT, USUAL_NAMES, choose_split, usual_name
from awq.errors import InputError
from awq.support.messages import get_logger, listing

logger = get_logger(__name__)

ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.\w+)?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
DOCUMENT_SUFFIXES = (".md", ".rst")  # pages that people write, and name as they like
SOUND_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff")
SHARD = r"([._-]?\d+)?(-of-\d+)?(-[0-9a-f]{16})?"


def data_files(folder: Path, split: str | None) -> list[Path]:
    """A folder's tables and texts. Where their paths name splits, only those of one split."""
    if (folder / "config.json").is_file() and any(any(folder.glob(weights)) for weights in ("*.safetensors", "*.bin")):
        raise InputError(f"{folder} holds a model, not text. Give a file of text, or a folder of such files.")
    paths = _visible_files(folder)
    found = [path for path in paths if kind_of(path) and not ABOUT_THE_DATA.fullmatch(path.name)]
    if not found:
        raise InputError(f"The folder {folder} holds no text, JSON, CSV, Parquet or Arrow file. Give one that does.")
    named = _named_splits(found, usual_name(split or DEFAULT_SPLIT))
    has_split_tables = any(kind_of(path) != "text" for path in named)
    splits: dict[str, list[Path]] = {}
    for path in found:
        if path in named or kind_of(path) != "text" or not has_split_tables:  # beside those, a text is a note
            splits.setdefault(named.get(path, DEFAULT_SPLIT), []).append(path)
    chosen = splits[choose_split(str(folder), list(splits), split)]
    if left_out := sorted({*paths} - {*chosen}):
        logger.info(
            "Reading %d files of %s, and not %s: those are of another split or kind, or are about the data.",
            *(len(chosen), folder, listing(map(Path.as_posix, left_out))),
        )
    return [folder / path for path in chosen]


def recordings_in(path: Path) -> list[Path]:
    """The files of sound in a folder, or the file itself if it is one."""
    paths = [path / each for each in _visible_files(path)] if path.is_dir() else [path]
    return [each for each in paths if each.suffix.lower() in SOUND_SUFFIXES]


def _visible_files(folder: Path) -> list[Path]:
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in paths if not any(part.startswith((".", "__")) for part in path.parts)]


def _named_splits(paths: list[Path], wanted: str) -> dict[Path, str]:
    """A folder or a file of just that name is a split. `a-test.txt` is one only beside the like of `a-train.txt`."""
    words = "|".join(map(re.escape, (wanted, *USUAL_NAMES)))
    exact, word = re.compile(rf"({words}){SHARD}"), re.compile(rf"(?<![^._-])({words})(?![^\d._-])")
    named: dict[Path, str] = {}
    families: dict[str, dict[Path, str]] = {}
    for path in paths:
        inner = uncompressed(Path(path.as_posix().lower()))
        if inner.suffix in DOCUMENT_SUFFIXES and wanted == DEFAULT_SPLIT:
            continue
        if match := next(filter(None, map(exact.fullmatch, inner.with_suffix("").parts)), None):
            named[path], family = usual_name(match[1]), "*"
        elif match := next(filter(None, map(word.search, inner.with_suffix("").parts)), None):
            family = re.sub(r"[\d._-]+|of", "", word.sub("*", match.string))
        else:
            continue
        families.setdefault(family, {})[path] = usual_name(match[1])
    has_train = any(DEFAULT_SPLIT in family.values() for family in families.values())
    for members in families.values():
        is_split = len(set(members.values())) > 1 or (wanted != DEFAULT_SPLIT and wanted in members.values())
        named |= {path: name for path, name in members.items() if is_split or (has_train and kind_of(path) != "text")}
    return named
