"""An output folder that appears whole or not at all, and never at the cost of the user's files."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError

from awq.errors import CheckpointError
from awq.messages import summary
from awq.models.checkpoint import CONFIG, GENERATION_CONFIG, SETTINGS_FILES, TOKENIZER_FILES, Checkpoint

# What overwriting replaces. Any other file in the folder is the user's, and stays.
CHECKPOINT_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    *SETTINGS_FILES,
    *TOKENIZER_FILES,
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*-of-*.bin",
)


class Output:
    """Where a checkpoint will go. Making one checks the place, so that a bad path fails before the long work."""

    def __init__(self, path: str | Path, overwrite: bool) -> None:
        self.name = str(path)
        self.overwrite = overwrite
        with self._explaining_failure():
            self.folder = Path(os.path.realpath(Path(path).expanduser()))
            self._check_existing()
            # Staging beside the output keeps it on one file system, where a rename is atomic.
            self._anchor = next(parent for parent in self.folder.parents if parent.exists())
            self._new_sibling("partial").rmdir()

    def require_space(self, size: int) -> None:
        if (free := shutil.disk_usage(self._anchor).free) < size:
            raise CheckpointError(
                f"No space for {self.name}: it needs {size / 1e6:,.1f} MB and the disk has {free / 1e6:,.1f} MB free. "
                "Free some space or choose another disk."
            )

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A folder to write into, which becomes the output if the block ends well and is removed if not."""
        with self._explaining_failure():
            staging = self._new_sibling("partial")
            try:
                yield staging
                for file in filter(Path.is_file, staging.rglob("*")):
                    with file.open("rb+") as handle:  # some file systems report a full disk only now
                        os.fsync(handle.fileno())
                self._check_existing()  # hours may have passed
                self._publish(staging)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _check_existing(self) -> None:
        if not self.folder.exists():
            return
        if not self.folder.is_dir():
            raise CheckpointError(f"{self.name} is a file. Give a new folder for the output.")
        if os.path.ismount(self.folder) or Path.cwd().resolve().is_relative_to(self.folder):
            raise CheckpointError(
                f"{self.name} is a mount point or holds the working directory, so it can't be replaced in one step. "
                "Give a new folder inside it."
            )
        if not any(self.folder.iterdir()):
            return
        if not ((self.folder / CONFIG).is_file() and Checkpoint(self.folder).is_quantized):
            raise CheckpointError(
                f"{self.name} already exists and isn't a quantized model, so awq won't overwrite it. Give a new folder."
            )
        if not self.overwrite:
            raise CheckpointError(
                f"{self.name} already exists. Give a new folder, or replace it with --overwrite (overwrite=True)."
            )

    def _publish(self, staging: Path) -> None:
        if not self.folder.exists():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(self.folder)
            return
        previous = self._sibling_name("previous")
        shutil.copymode(self.folder, staging)
        try:
            self.folder.rename(previous)
            staging.rename(self.folder)
        finally:  # also on Ctrl-C: either the old folder is back, or the new one has the user's files
            if not self.folder.exists():
                previous.rename(self.folder)
            elif previous.exists() and not staging.exists():
                self._carry_over(previous)

    def _carry_over(self, previous: Path) -> None:
        for entry in previous.iterdir():
            replaced = (self.folder / entry.name).exists()
            if not replaced and not any(fnmatch(entry.name, pattern) for pattern in CHECKPOINT_FILES):
                entry.rename(self.folder / entry.name)
        shutil.rmtree(previous, ignore_errors=True)

    def _sibling_name(self, role: str) -> Path:
        return self._anchor / f".{self.folder.name[:40]}.{role}-{uuid.uuid4().hex[:8]}"

    def _new_sibling(self, role: str) -> Path:
        path = self._sibling_name(role)
        path.mkdir()  # not mkdtemp, whose private mode the output would keep
        return path

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"Can't write {self.name}: {summary(error)}. Free some space or choose another place."
            ) from error
