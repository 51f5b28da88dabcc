"""Data sets on the Hugging Face hub, streamed by the `datasets` library."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from awq.corpus.documents import Row, numbered
from awq.corpus.extras import require
from awq.corpus.splits import choose_split
from awq.errors import InputError
from awq.messages import summary

HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(:[\w.-]+)?", re.ASCII)  # owner/name or owner/name:subset

PILEVAL = "pileval"  # AutoAWQ's name for its default
PILEVAL_ID = "mit-han-lab/pile-val-backup"
PILEVAL_CHARACTERS = 2000  # from each document: the Pile has whole books, and one would fill every sample


def may_be_id(name: str) -> bool:
    """Not if it starts with a folder that is here: then it is a mistyped path."""
    match = HUB_ID.fullmatch(name)
    return name == PILEVAL or (match is not None and len(name) < 255 and not Path(match["owner"]).is_dir())


def open_rows(name: str, split: str | None) -> Callable[[], Iterator[Row]]:
    """Find the data set now; each call of the result streams its rows from the start."""
    repository, _, subset = (PILEVAL_ID if name == PILEVAL else name).partition(":")
    missing = f"There is no file or folder {name}"
    datasets = require("datasets", f"{missing}. Reading a data set of that name from the hub")
    try:
        splits = datasets.load_dataset(repository, subset or None, streaming=True, trust_remote_code=False)
    except Exception as error:  # from the library, the hub's client or one of several HTTP libraries
        raise InputError(
            f"{missing}, and the hub gave no data set of that name ({summary(error)}). Check the name and the "
            "connection. A subset is named as owner/name:subset, and a gated data set needs `hf auth login`."
        ) from error
    chosen = splits[choose_split(name, [str(key) for key in splits], split)]
    return lambda: numbered("row", name, _stream(name, chosen))


def _stream(name: str, data_set: Any) -> Iterator[Any]:
    try:
        for row in data_set:
            yield row["text"][:PILEVAL_CHARACTERS] if name == PILEVAL else row
    except Exception as error:
        raise InputError(
            f"Can't read the data set {name}: {summary(error)}. Try again, or download it and give its folder."
        ) from error
