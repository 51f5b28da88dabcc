"""The folder beside an output in which it is made, so that it appears whole or not at all."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from awq.errors import CheckpointError
from awq.support.messages import summary


class Workspace(ABC):
    """Making one checks the output's place, so that a bad path fails before the long work.

    The work is done beside the output, on one file system, where a rename is atomic:

        OUT.partial/awq.lock    held by the one process that may write
        OUT.partial/awq-state/  what a killed run needs to go on
        OUT.partial/awq-new/    what is being written
        OUT.partial/awq-swap/   the files being replaced, for the moment of the swap
        OUT.partial/awq-trash/  the state being deleted

    `resumes` says that the caller keeps a state here.
    """

    def __init__(self, name: str, path: Path, overwrite: bool, resumes: bool) -> None:
        self.name, self.path, self.overwrite, self._resumes = name, path, overwrite, resumes
        self.workspace = path.parent / f"{path.name}.partial"
        self.state, self._new, self._old, self._trash = (
            self.workspace / f"awq-{role}" for role in ("state", "new", "swap", "trash")
        )
        self._published = self.state / "published"  # the run that owns the state made the output, and died just after
        self._is_claimed = False
        with self.claimed():
            pass

    def require_space(self, size: int) -> None:
        anchor = next(parent for parent in self.path.parents if parent.exists())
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
                for missing in reversed([path for path in (self.workspace, *self.path.parents) if not path.exists()]):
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
        """A folder to write into, whose files become the output if the block ends well and are removed if not."""
        with self.claimed(), self.explaining_failure():
            try:
                self._new.mkdir()
                yield self._new
                self._check_place()
                self._check_contents()  # hours may have passed
                self._publish()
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
        busy = CheckpointError(f"Another run is writing {self.name}. Wait for it to end, or give another name.")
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

    def _secure(self) -> None:
        """The last step before the new files are moved."""
        for file in filter(Path.is_file, self._new.rglob("*")):
            with file.open("rb+") as handle:  # some file systems report a full disk only now
                os.fsync(handle.fileno())
        if self._resumes:
            self._published.touch()

    def _clean_up(self, unmoved: str) -> None:
        """`unmoved` is a file that is among the new ones until they have become the output."""
        if (self._new / unmoved).exists():
            self._published.unlink(missing_ok=True)
        for leftover in (self._old, self._new, self._trash):
            shutil.rmtree(leftover, ignore_errors=True)

    @property
    def _may_replace(self) -> bool:
        return self.overwrite or (self._resumes and self._published.exists())

    @abstractmethod
    def _check_place(self) -> None:
        """Refuse a path that can't be the output."""

    @abstractmethod
    def _check_contents(self) -> None:
        """Refuse to replace what is there, unless that is safe and wanted."""

    @abstractmethod
    def _publish(self) -> None:
        """Move the new files into their place."""

    @abstractmethod
    def _recover(self) -> None:
        """Put right what a killed process left half done."""


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
