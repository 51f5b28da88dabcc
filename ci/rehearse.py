"""A whole release of HEAD on this machine. It tags a private clone, and publishes to loopback and a local channel.

Artifacts and results are kept by commit, so a later run does only the steps that have not passed yet.
"""

import argparse
import functools
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from packaging.requirements import Requirement

from ci import cells, conda, cross, index, install_lines, matrix, parts, publish, sdist, solve, stage, verify, wheel
from ci.environments import python_of, scripts_of, uv
from ci.matrix import Cell
from ci.shell import INDEX_BRANCH, ROOT, ReleaseError, cache, only, path_with, run, say, scratch

VERSION = "99.0.0"  # Later than any real release, so no installer can prefer a published one.
SHOWN = "cu121"  # The variant that is installed, tested and rebuilt. The oldest toolkit is the likeliest to break.
STEPS = ["wheels", "sdist", "reproduce", "cells", "source", "conda", "publish", "cross", "solve", "matrix"]
USUAL_STEPS = STEPS[:-1]  # The whole matrix runs the tests dozens of times, so it runs only when it is named.


class Rehearsal:
    """Each of STEPS is a method, which builds what it lacks and returns what it found."""

    def __init__(self, folder: Path, commit: str, torch_backend: str) -> None:
        self.repository, self.built = folder / "repository", folder / "built"
        self.platform, self.torch_backend = matrix.host(), torch_backend
        if not self.repository.exists():
            clone = Path(tempfile.mkdtemp(dir=folder))
            run("git", "clone", "--quiet", "--no-tags", "--no-checkout", ROOT, clone)
            run("git", "checkout", "--quiet", "-B", "rehearsal", commit, cwd=clone)
            run("git", "-c", "tag.gpgSign=false", "tag", f"v{VERSION}", cwd=clone)
            clone.rename(self.repository)

    def wheel(self, variant: str) -> Path:
        kept = next(self.built.glob(self.platform.wheel_pattern(variant)), None)
        return kept or wheel.build(self.platform.variant(variant), self.built, repository=self.repository)

    def source_archive(self) -> Path:
        return next(self.built.glob("*.tar.gz"), None) or sdist.build(self.built, repository=self.repository)

    def conda_package(self, name: str) -> Path:
        variant = self.platform.variant(name)
        pattern = f"*/awq-{VERSION}-{variant.conda_label}_*.conda"
        if not any(self.built.glob(pattern)):
            conda.build(variant, self.built, repository=self.repository)
        return only(self.built, pattern)

    def wheels(self) -> str:
        return ", ".join(f"+{name} {self.wheel(name).stat().st_size / 1e6:.1f} MB" for name in self.platform.variants)

    def sdist(self) -> str:
        return self.source_archive().name

    def reproduce(self) -> str:
        first = self.wheel(SHOWN)
        with scratch() as out:
            second = wheel.build(matrix.VARIANTS[SHOWN], out, repository=self.repository)
            if first.read_bytes() != second.read_bytes():
                kept = shutil.copy(second, self.built.parent)
                raise ReleaseError(f"two builds of one commit differ: {first} and {kept}")
        return f"+{SHOWN} twice, sha256 {index.sha256(first)[:16]}"

    def cells(self) -> str:
        return "; ".join(self.test_in(matrix.spanning_cells()))

    def matrix(self) -> str:
        return f"{len(self.test_in(matrix.every_cell()))} cells"

    def test_in(self, chosen: Sequence[Cell]) -> list[str]:
        """Tests each cell that has not passed yet, and returns the versions of all."""
        wheels, failed = [self.wheel(SHOWN)], []
        records = {cell: self.built.parent / f"cell-{cell.python}-{cell.torch}.passed" for cell in chosen}
        for cell, record in records.items():
            if record.exists():
                continue
            try:
                versions = cells.test(wheels, cell, torch_backend=self.torch_backend, checkout=self.repository)
                record.write_text(versions, encoding="utf-8")
            except ReleaseError as error:
                failed.append(f"{cell}: {error}")
            uv("cache", "clean", "torch", "triton")  # Each cell has its own, of 2 GB, and all would fill the disk.
        if failed:
            raise ReleaseError("\n".join(failed))
        return [record.read_text(encoding="utf-8") for record in records.values()]

    def source(self) -> str:
        extras, cell = ",".join(matrix.EXTRAS), matrix.spanning_cells()[1]
        lines = [f'uv pip install "awq[{extras}] @ {self.source_archive().as_uri()}"']
        lines += [line for line in self.lines() if "git+" in line]
        for line in lines:
            self.install_and_run(line, cell)
        return f"{len(lines)} lines: the sdist and a git URL, with extras"

    def conda(self) -> str:
        packages = [self.conda_package(name) for name in ("cpu", SHOWN)]
        with scratch() as channel:
            shutil.copytree(self.built / self.platform.conda, channel / self.platform.conda)
            conda.write_index(channel)
            first, *others = [line for line in self.lines(channel=channel.as_uri()) if line.startswith("conda")]
            for line, name in [(first, SHOWN), *((line, "cpu") for line in [first, *others])]:
                variant = matrix.VARIANTS[name]
                with scratch() as folder:
                    build = conda.install(line, folder / "env", cuda=variant.cuda)
                    if not build.startswith(f"{variant.conda_label}_"):
                        raise ReleaseError(f"`{line}` chose {build} where {variant.conda_label} was right.")
                    require_extras(python_of(folder / "env"), line)
                    verify.run_main_job(python_of(folder / "env"), scripts_of(folder / "env"), cuda=variant.cuda or "")
        return ", ".join(package.name for package in packages)

    def publish(self) -> str:
        self.wheels()
        self.source_archive()
        oldest, _, newest = matrix.spanning_cells()
        with scratch() as root, serving(root) as url:
            for part in (parts.SDIST, parts.wheels(self.platform)):
                stage.stage(part, self.built, root / "staged", f"v{VERSION}")
            stage.check_for_pypi(root / "staged")
            run("git", "init", "--quiet", "--bare", root / "remote")
            publish.to_index(root / "staged" / "github", str(root / "remote"), f"{url}/staged/github", VERSION, run)
            run("git", "clone", "--quiet", "--branch", INDEX_BRANCH, root / "remote", root / "site")
            lines = [line for line in self.lines(index=f"{url}/site") if "pip install" in line and "git+" not in line]
            as_pypi = dict.fromkeys(["PIP_FIND_LINKS", "UV_FIND_LINKS"], f"{url}/staged/pypi/")
            for line in lines:
                self.install_and_run(line, newest if line.startswith("uv") else oldest, as_pypi)
        return f"{len(lines)} lines of the README and the install page"

    def cross(self) -> str:
        for name in cross.TARGETS:
            cross.compile_for(name, self.repository)
        return ", ".join(cross.TARGETS)

    def solve(self) -> str:
        return solve.solve(list(matrix.PLATFORMS.values()), self.repository)

    def lines(self, *, index: str = "", channel: str = "") -> list[str]:
        """The documented commands, with nothing changed but the version and the places that they install from."""
        lines = [line.replace("==X", f"=={VERSION}") for line in install_lines.read(self.repository)]
        places = {"index": index, "channel": channel, "repository": self.repository.as_uri()}
        return [install_lines.filled_in(line, **places) for line in lines]

    def install_and_run(self, line: str, cell: Cell, env: Mapping[str, object] = {}) -> None:
        """Types a line into the shell of an environment that has torch."""
        label = re.search(r"/whl/(\w+)", line)
        version = f"{VERSION}+{label[1]}" if label else VERSION
        with scratch() as folder:
            python = cells.prepare(folder / "env", cell, self.torch_backend)
            if cell.transformers:
                uv("pip", "install", "--python", python, f"transformers{cell.transformers}")
            activated = {"VIRTUAL_ENV": folder / "env", "PATH": path_with(python.parent, Path(sys.executable).parent)}
            with cells.keeping_torch(python):
                run("bash", "-c", line, cwd=folder, env={**env, **activated, **cells.WITHOUT_CUDA})
            if (found := cells.installed(python, "awq")) != version:
                raise ReleaseError(f"`{line}` installed awq {found}, not {version}.")
            require_extras(python, line)
            verify.run_main_job(python, python.parent, cuda=verify.cuda_of(version))


def require_extras(python: Path, line: str) -> None:
    """pip only warns of an extra that a package doesn't have."""
    extras = [extra for extra in matrix.EXTRAS if re.search(rf"awq(-|\[[\w,]*){extra}\b", line)]
    for requirement in set(matrix.requirements(*extras)) - set(matrix.requirements()):
        cells.installed(python, Requirement(requirement).name)


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"run only these, even if they passed: {', '.join(STEPS)}"
    )
    parser.add_argument("--commit", default="HEAD")
    parser.add_argument(
        "--torch-backend", default="", help="a build from PyTorch's index, such as cpu; by default, PyPI's"
    )


def main(args: argparse.Namespace) -> None:
    if unknown := [step for step in args.steps if step not in STEPS]:
        raise ReleaseError(f"there is no step '{unknown[0]}'. The steps are {', '.join(STEPS)}.")
    if matrix.host().name != "linux-x86_64":
        raise ReleaseError("the rehearsal needs x86-64 Linux. Elsewhere, use `ci/do wheel` and `ci/do cells`.")
    commit = run("git", "rev-parse", "--verify", f"{args.commit}^{{commit}}", cwd=ROOT, capture=True)
    folder = cache() / "rehearsals" / commit[:12]
    folder.mkdir(parents=True, exist_ok=True)
    rehearsal = Rehearsal(folder, commit, args.torch_backend)

    failures = {}
    for step in args.steps or [step for step in USUAL_STEPS if not (folder / f"{step}.passed").exists()]:
        record, started = folder / f"{step}.passed", time.monotonic()
        record.unlink(missing_ok=True)
        say(f"Step {step}")
        try:
            found = getattr(rehearsal, step)()
            record.write_text(f"{found} ({time.monotonic() - started:.0f} s)", encoding="utf-8")
        except ReleaseError as error:
            say(f"Step {step} failed: {error}")
            failures[step] = f"FAILED   {error}"

    print(f"\nRehearsal of {commit[:12]}, kept in {folder}")
    for step in STEPS:
        record = folder / f"{step}.passed"
        outcome = f"passed   {record.read_text(encoding='utf-8')}" if record.exists() else failures.get(step, "not run")
        print(f"  {step:10} {outcome}")
    if failures:
        raise ReleaseError(f"{', '.join(failures)} failed.")
