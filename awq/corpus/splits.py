"""The parts of a data set, under the several names that each goes by."""

from collections.abc import Sequence

from awq.errors import InputError

DEFAULT_SPLIT = "train"
USUAL_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def usual_name(split: str) -> str:
    return USUAL_NAMES.get(split.lower(), split.lower())


def choose_split(name: str, splits: Sequence[str], wanted: str | None) -> str:
    """The wanted split. By default it is "train", or else the first: scripts pass "train" without meaning it."""
    if wanted is not None and wanted in splits:
        return wanted
    usual = usual_name(wanted or DEFAULT_SPLIT)
    if matching := [split for split in splits if usual_name(split) == usual]:
        return matching[0]
    if usual == DEFAULT_SPLIT and splits:
        return splits[0]
    raise InputError(f"{name} has no split {wanted!r}. Choose from: {', '.join(splits)}.")
