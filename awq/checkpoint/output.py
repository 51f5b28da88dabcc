"""An output folder that appears whole or not at all, and never at the cost of the user's files."""

import os
import shutil
from pathlib import Path

from awq.checkpoint import swap
from awq.checkpoint.files import CONFIG, TOKENIZER_FILES, matches
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.workspace import Workspace
from awq.errors import CheckpointError


class Output(Workspace):
    """Where a checkpoint will go. `ours` says that the caller itself wrote what is there now."""

    def __init__(self, path: str | Path, overwrite: bool, ours: bool = False, resumes: bool = False) -> None:
        if not str(path).strip():
            raise CheckpointError("The output's name is empty. Give a new folder.")
        self.folder, self._ours = Path(os.path.realpath(Path(path).expanduser())), ours
        super().__init__(str(path), self.folder, overwrite, resumes)

    def _publish(self) -> None:
        outgoing = swap.prepare(self._new, self.folder, self._holds_only_a_tokenizer())
        self._secure()
        if self.folder.exists():
            swap.swap(self._new, self.folder, self._old, outgoing)
        else:
            self._new.rename(self.folder)

    def _recover(self) -> None:
        """Afterwards the output holds the old checkpoint or the new one, whole."""
        swap.undo(self._new, self.folder, self._old)
        self._recover_moved_folder(self.workspace / "awq-old")
        self._clean_up(CONFIG)

    def _recover_moved_folder(self, moved: Path) -> None:
        """Version 1 of the state has this too: the first release moved the whole output aside to replace it."""
        if moved.exists() and not self.folder.exists():
            moved.rename(self.folder)
        elif moved.exists():
            for entry in moved.iterdir():
                if not (self.folder / entry.name).exists() and not matches(entry.name, swap.CHECKPOINT_FILES):
                    entry.rename(self.folder / entry.name)
            shutil.rmtree(moved)

    def _check_place(self) -> None:
        if not self.folder.exists():
            return
        if not self.folder.is_dir():
            raise CheckpointError(f"{self.name} is a file. Give a new folder for the output.")
        if os.path.ismount(self.folder) or Path.cwd().resolve().is_relative_to(self.folder):
            raise CheckpointError(
                f"{self.name} is a mount point or holds the working directory, and awq works beside its output. "
                "Give a new folder inside it."
            )

    def _check_contents(self) -> None:
        if not self.folder.exists() or self._holds_only_a_tokenizer() or self._ours:
            return
        if not ((self.folder / CONFIG).is_file() and Checkpoint(self.folder).is_quantized):
            raise CheckpointError(
                f"{self.name} already exists and isn't a quantized model, so awq won't overwrite it. Give a new folder."
            )
        if not self._may_replace:
            raise CheckpointError(
                f"{self.name} already exists. Give a new folder, or replace it with --overwrite (overwrite=True)."
            )

    def _holds_only_a_tokenizer(self) -> bool:
        """Or nothing. Scripts often save the tokenizer before the model."""
        files = (path.relative_to(self.folder) for path in self.folder.rglob("*") if not path.is_dir())
        return self.folder.is_dir() and all(matches(path.as_posix(), TOKENIZER_FILES) for path in files)
