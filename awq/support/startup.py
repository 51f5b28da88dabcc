"""Starting sooner."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """For a command's first imports of torch and transformers, which make a million objects that last for good.

    The garbage collector would walk them again and again: for a fifth of the start, and then in the middle of steps.
    """
    if "torch" in sys.modules:  # another program has called the command, and its objects are its own
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
