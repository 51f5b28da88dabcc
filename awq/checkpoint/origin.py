"""What may be published of where a model came from, which the user gave as a folder or a hub id."""

import os
import re
from pathlib import Path

HUB_MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
HUB_CACHE_FOLDER = re.compile(r"models--([\w.-]+)/snapshots/[0-9a-f]+$", re.ASCII)


def hub_id_of(model: str) -> str | None:
    """Its id, if it came from the hub, by name or through the hub's cache."""
    if cached := HUB_CACHE_FOLDER.search(Path(model).as_posix()):
        return cached[1].replace("--", "/")
    return model if HUB_MODEL_ID.fullmatch(model) and not Path(model).exists() else None


def public_name(model: str) -> str:
    """A folder gives only its last part."""
    name = hub_id_of(model) or Path(os.path.abspath(Path(model).expanduser())).name  # noqa: PTH100 (keep links)
    return "".join(filter(str.isprintable, name)) or "model"
