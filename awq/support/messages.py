"""Pieces of one-line messages, and the logger that they go to."""

import logging
import re
from collections.abc import Iterable

MAX_SUMMARY = 200  # characters
MAX_LISTED = 3
_CONTROLS = re.compile(r"[\x05\x07\x08\x0b-\x0f\x1b\x7f-\x9f]")  # those that a terminal acts on, but for \t and \n


def inert(text: str) -> str:
    """The text with control characters spelled out, so that a model or a file can't command a terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def make_inert(record: logging.LogRecord) -> bool:
    """A logging filter that passes every record."""
    if _CONTROLS.search(message := record.getMessage()):
        record.msg, record.args = inert(message), ()
    return True


def get_logger(name: str) -> logging.Logger:
    """The filter is on each module's logger, since a parent's filters never see its children's records."""
    logger = logging.getLogger(name)
    logger.addFilter(make_inert)
    return logger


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


def alternatives(choices: Iterable[object]) -> str:
    """Such as "2, 3 or 4"."""
    *rest, last = map(str, choices)
    return f"{', '.join(rest)} or {last}" if rest else last


def torch_too_old(transformers_version: str, torch_version: str) -> str:
    """The advice for a transformers that has switched torch off: pip pairs any torch with the newest one."""
    return (
        f"transformers {transformers_version} doesn't support torch {torch_version}. "
        "Run `pip install 'transformers<5'`, or upgrade torch."
    )
