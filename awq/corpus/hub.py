"""Data sets on the Hugging Face hub, streamed by the `datasets` library."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from awq.corpus.documents import Rows, numbered
from awq.corpus.spans import MIN_PARTS, evenly
from awq.corpus.splits import choose_split
from awq.errors import InputError
from awq.support.extras import require
from awq.support.messages import summary

HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(:[\w.-]+)?", re.ASCII)  # owner/name or owner/name:subset
MAX_STREAMED = 2**27  # characters

PILEVAL = "pileval"  # AutoAWQ's name for its default
PILEVAL_ID = "mit-han-lab/pile-val-backup"
PILEVAL_CHARACTERS = 2000  # from each document: the Pile has whole books, and one would fill every sample


def may_be_id(name: str) -> bool:
    """Whether a name may be a hub id. One that starts with a folder that is here is a mistyped path."""
    match = HUB_ID.fullmatch(name)
    return name == PILEVAL or (match is not None and len(name) < 255 and not Path(match["owner"]).is_dir())


def open_data_set(name: str, split: str | None) -> Any:
    """One of the hub's data sets, as a `datasets.IterableDataset`."""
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
    return splits[choose_split(name, [str(key) for key in splits], split)]


def tables(name: str, data_set: Any, on_cut: Callable[[], None], enough: int | None) -> Iterator[Rows]:
    """A data set's rows.

    With `enough`, a large one gives at least so many characters, from the starts of shards all over it.
    """
    if enough is None:
        yield numbered("row", name, _stream(name, data_set, None, on_cut))
    elif name == PILEVAL:  # it is shuffled, so its start stands for it all
        yield numbered("row", name, _stream(name, data_set, enough, lambda: None))
    else:
        count = data_set.num_shards
        chosen, limit = evenly(range(count), MIN_PARTS), max(enough, MAX_STREAMED)
        for index in chosen:
            rows = _stream(
                name, data_set.shard(count, index), limit // len(chosen), on_cut if count < MIN_PARTS else lambda: None
            )
            yield numbered("row", f"shard {index} of {name}" if count > 1 else name, rows)


def _stream(name: str, data_set: Any, limit: int | None, on_cut: Callable[[], None]) -> Iterator[Any]:
    read = 0
    try:
        for row in data_set:
            if limit is not None and read > limit:
                return on_cut()
            yield (row := row["text"][:PILEVAL_CHARACTERS] if name == PILEVAL else row)
            read += len(str(row))
    except Exception as error:
        raise InputError(
            f"Can't read the data set {name}: {summary(error)}. Try again, or download it and give its folder."
        ) from error
