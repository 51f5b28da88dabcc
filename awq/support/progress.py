"""Progress and time left, on stderr."""

import sys

from tqdm.auto import tqdm

LOG_FILE_INTERVAL = 15.0  # seconds between updates when nobody is watching a terminal


def progress(description: str, total: int, unit: str, done: int = 0) -> tqdm:
    """A bar to use in a `with` block. `TQDM_DISABLE=1` in the environment turns it off."""
    watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    interval = 0.1 if watched else LOG_FILE_INTERVAL
    return tqdm(desc=description, total=total, unit=unit, initial=done, mininterval=interval, miniters=1)
