"""A GGUF file that appears whole or not at all, with its card beside it."""

import os
from pathlib import Path

from awq.checkpoint.card import read_card
from awq.checkpoint.swap import free_name
from awq.checkpoint.workspace import Workspace
from awq.errors import CheckpointError
from awq.quant.choices import GGUF_SUFFIX, is_gguf
from awq.support.messages import get_logger

logger = get_logger(__name__)

MAGIC = b"GGUF"
STAGED_FILE, STAGED_CARD = "model.gguf", "model.md"  # in the folder of `staged`; the card is optional


class GgufOutput(Workspace):
    """A link is replaced, and not the file that it leads to, which may be in the hub's cache."""

    def __init__(self, path: str | Path, overwrite: bool, resumes: bool = False) -> None:
        if not is_gguf(path):
            raise CheckpointError(f"The output is one file, and {str(path)!r} doesn't end in {GGUF_SUFFIX}. Add that.")
        given = Path(path).expanduser()
        super().__init__(str(path), Path(os.path.realpath(given.parent)) / given.name, overwrite, resumes)

    def _check_place(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise CheckpointError(f"{self.name} is there, and isn't a file. Give a new name for the output.")

    def _check_contents(self) -> None:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            if file.read(len(MAGIC)) not in (MAGIC, b""):
                raise CheckpointError(
                    f"{self.name} already exists and isn't a GGUF file, so awq won't overwrite it. Give a new name."
                )
        if not self._may_replace:
            raise CheckpointError(f"{self.name} already exists. Give a new name, or replace it with --overwrite.")

    def _publish(self) -> None:
        card, new = self.path.with_suffix(".md"), self._new / STAGED_CARD
        old = read_card(card)
        is_ours = old is not None and old.is_intact
        if old is not None and is_ours and new.exists():
            with new.open("ab") as file:
                file.write(old.notes.encode())
        self._secure()
        (self._new / STAGED_FILE).replace(self.path)
        if new.exists() and (is_ours or not os.path.lexists(card)):
            new.replace(card)
        elif new.exists():
            new.rename(aside := card.with_name(free_name(card.name, "new", card.parent)))
            logger.warning("Kept the %s that was there, and wrote the file's card as %s.", card.name, aside.name)
        elif is_ours:
            logger.warning("%s describes the file that was replaced.", card.name)

    def _recover(self) -> None:
        self._clean_up(STAGED_FILE)
