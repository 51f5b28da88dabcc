"""An output folder that appears whole or not at all, and never at the cost of the user's files."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from awq.checkpoint import swap
from awq.checkpoint.files import CONFIG, TOKENIZER_FILES, matches
from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError
from awq.support.messages import summary


class Output:
    """Where a checkpoint will go. Making one checks the place, so that a bad path fails before the long work.

    The work is done beside it, on one file system, where a rename is atomic:

        OUT.partial/awq.lock    held by the one process that may write
        OUT.partial/awq-state/  what a killed run needs to go on
        OUT.partial/awq-new/    the checkpoint being written
        OUT.partial/awq-swap/   the files being replaced, for the moment of the swap
        OUT.partial/awq-trash/  the state being deleted

    `ours` says that the caller itself wrote what is there now, and `resumes` that it keeps a state here.
    """

    def __init__(self, path: str | Path, overwrite: bool, ours: bool = False, resumes: bool = False) -> None:
        if not (name := str(path)).strip():
            raise CheckpointError("The output's name is empty. Give a new folder.")
        self.name = name
        self.overwrite, self._ours, self._resumes = overwrite, ours, resumes
        self.folder = Path(os.path.realpath(Path(path).expanduser()))
        self.workspace = self.folder.parent / f"{self.folder.name}.partial"
        self.state, self._new, self._old, self._trash = (
            self.workspace / f"awq-{role}" for role in ("state", "new", "swap", "trash")
        )
        self._published = self.state / "published"  # the run that owns the state made the output, and died just after
        self._is_claimed = False
        with self.claimed():
            pass

    def require_space(self, size: int) -> None:
        anchor = next(parent for parent in self.folder.parents if parent.exists())
        if (free := shutil.disk_usage(anchor).free) < size:
            raise CheckpointError(
                f"No space for {self.name}: it needs {size / 1e6:,.1f} MB and the disk has {free / 1e6:,.1f} MB free. "
                "Free some space or choose another disk."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes from this output, and put right what a killed one left half done."""
        if self._is_claimed:
            yield
            return
        with ExitStack() as release:
            with self.explaining_failure():
                self._check_place()
                for missing in reversed([path for path in (self.workspace, *self.folder.parents) if not path.exists()]):
                    missing.mkdir(exist_ok=True)
                    release.callback(_remove_if_empty, missing)
                release.callback(_remove_if_empty, self.workspace)
                release.enter_context(self._locked())
                self._recover()
                self._check_contents()
            self._is_claimed = True
            try:
                yield
            finally:
                self._is_claimed = False

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A folder to write into, which becomes the output if the block ends well and is removed if not."""
        with self.claimed(), self.explaining_failure():
            try:
                self._new.mkdir()
                yield self._new
                self._check_place()
                self._check_contents()  # hours may have passed
                outgoing = swap.prepare(self._new, self.folder, self._holds_only_a_tokenizer())
                for file in filter(Path.is_file, self._new.rglob("*")):
                    with file.open("rb+") as handle:  # some file systems report a full disk only now
                        os.fsync(handle.fileno())
                if self._resumes:
                    self._published.touch()
                if self.folder.exists():
                    swap.swap(self._new, self.folder, self._old, outgoing)
                else:
                    self._new.rename(self.folder)
            finally:
                self._recover()

    def discard_state(self) -> None:
        """Delete the resume state in one step, so that no kill leaves a part of it."""
        with self.explaining_failure():
            if self.state.exists():
                self.state.rename(self._trash)
                shutil.rmtree(self._trash)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"Can't write {self.name}: {summary(error)}. Free some space or choose another place."
            ) from error

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system drops the lock with the process, however that ends."""
        path = self.workspace / "awq.lock"
        lock = FileLock(path, timeout=0)
        busy = CheckpointError(f"Another run is writing {self.name}. Wait for it to end, or give another folder.")
        try:
            lock.acquire()
        except Timeout as error:
            raise busy from error
        try:
            if not path.exists():  # its last holder removed it just as we opened it
                raise busy
            yield
        finally:
            if os.name != "nt":  # there, an open file can't be removed, and releasing it does that
                path.unlink(missing_ok=True)
            lock.release()

    def _recover(self) -> None:
        """Afterwards the output holds the old checkpoint or the new one, whole."""
        swap.undo(self._new, self.folder, self._old)
        self._recover_moved_folder(self.workspace / "awq-old")
        if (self._new / CONFIG).exists():
            self._published.unlink(missing_ok=True)
        for leftover in (self._old, self._new, self._trash):
            shutil.rmtree(leftover, ignore_errors=True)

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
        if not self.overwrite and not (self._resumes and self._published.exists()):
            raise CheckpointError(
                f"{self.name} already exists. Give a new folder, or replace it with --overwrite (overwrite=True)."
            )

    def _holds_only_a_tokenizer(self) -> bool:
        """Or nothing. Scripts often save the tokenizer before the model."""
        files = (path.relative_to(self.folder) for path in self.folder.rglob("*") if not path.is_dir())
        return self.folder.is_dir() and all(matches(path.as_posix(), TOKENIZER_FILES) for path in files)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
