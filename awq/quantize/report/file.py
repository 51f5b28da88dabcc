"""The report of a run: one HTML page that needs no other file, no network and no script."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from awq.errors import InputError
from awq.quantize.report.page import SIGNATURE, render
from awq.quantize.report.result import Result
from awq.support.messages import summary

SUFFIXES = (".html", ".htm")
HEAD_BYTES = 1024  # hold the signature
ADVICE = "Give the path of a new file, such as report.html."


class Report:
    """Where the page will go. Making one checks the place, so that a bad path fails before the long work.

    `protected` are the run's other files and folders, which need not exist yet.
    """

    def __init__(self, path: str | Path, protected: Iterable[str | Path] = ()) -> None:
        self.name = str(path)
        with self._explaining_failure():
            self._path = _resolve(path)
            self._check_existing()
            for other in map(_resolve, protected):
                inside = self._path.is_relative_to(other) and self._path.suffix.lower() not in SUFFIXES
                if inside or other.is_relative_to(self._path):
                    raise InputError(
                        f"The report {self.name} would take the place of {other} or a file in it. {ADVICE}"
                    )
            nearest = next(parent for parent in self._path.parents if parent.exists())
            trial = self._temporary(nearest)
            trial.touch()
            trial.unlink()

    def write(self, result: Result) -> None:
        """Write the page, whole or not at all."""
        page = render(result).encode(errors="replace")
        with self._explaining_failure():
            self._check_existing()  # hours may have passed
            self._path.parent.mkdir(parents=True, exist_ok=True)
            temporary = self._temporary(self._path.parent)
            try:
                temporary.write_bytes(page)
                temporary.replace(self._path)
            finally:
                temporary.unlink(missing_ok=True)

    def _check_existing(self) -> None:
        if self.name.endswith(("/", os.sep)) or self._path.is_dir():
            raise InputError(f"The report {self.name or repr(self.name)} names a folder. {ADVICE}")
        try:
            self._path.stat()
        except FileNotFoundError:
            return
        if self._path.is_file():
            with self._path.open("rb") as file:
                if not (head := file.read(HEAD_BYTES)) or SIGNATURE.encode() in head:
                    return
        raise InputError(f"{self.name} already exists and isn't a report, so awq won't overwrite it. {ADVICE}")

    @staticmethod
    def _temporary(folder: Path) -> Path:
        return folder / f".awq-report-{uuid.uuid4().hex[:8]}"

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # the latter is for ~ with an unknown user
            raise InputError(f"Can't write the report {self.name}: {summary(error)}. {ADVICE}") from error


def _resolve(path: str | Path) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))
