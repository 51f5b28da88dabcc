"""Pieces of one-line messages."""

from collections.abc import Iterable

MAX_SUMMARY = 200  # characters
MAX_LISTED = 3


def summary(error: BaseException) -> str:
    """Another library's error, on one line, to quote inside one of ours."""
    text = (error.strerror if isinstance(error, OSError) else None) or str(error) or type(error).__name__
    text = " ".join(text.split())
    return text.rstrip(".") if len(text) <= MAX_SUMMARY else text[:MAX_SUMMARY] + "..."


def listing(names: Iterable[str]) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    rest = len(names) - MAX_LISTED
    return ", ".join(names[:MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def torch_too_old(transformers_version: str, torch_version: str) -> str:
    """For when transformers has switched torch off: pip pairs any torch with the newest transformers."""
    return (
        f"transformers {transformers_version} doesn't support torch {torch_version}. "
        "Run `pip install 'transformers<5'`, or upgrade torch."
    )
