"""A whole release of HEAD on this machine. It tags a private clone, and publishes to loopback and a local channel.

Artifacts and results are kept by commit, so a later run does only the steps that have not passed yet.
"""

import argparse
import functools
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from ci import cells, conda, cross, index, matrix, publish, sdist, stage, verify, wheel
from ci.environments import python_of, scripts_of
from ci.shell import ROOT, ReleaseError, cache, only, run, say, scratch

VERSION = "99.0.0"  # Later than any real release, so no installer can prefer a published one.
SHOWN = "cu121"  # The variant that is installed, tested and rebuilt. The oldest toolkit is the likeliest to break.
STEPS = ["wheels", "sdist", "reproduce", "cells", "source", "conda", "publish", "cross"]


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
        kept = next(self.built.glob(f"*/awq-*-{variant.conda_label}_*.conda"), None)
        return kept or conda.build(variant, self.built, repository=self.repository)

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
        wheels, tested, failed = [self.wheel(SHOWN)], [], []
        for cell in matrix.spanning_cells():
            try:
                tested.append(cells.test(wheels, cell, torch_backend=self.torch_backend, checkout=self.repository))
            except ReleaseError as error:
                failed.append(f"Python {cell.python} with torch {cell.torch}: {error}")
        if failed:
            raise ReleaseError("\n".join(failed))
        return "; ".join(tested)

    def source(self) -> str:
        git_url = f"awq @ git+{self.repository.as_uri()}@v{VERSION}"
        for installer, requirement in (("uv", self.source_archive()), ("pip", git_url)):
            self.install_and_run(installer, matrix.spanning_cells()[1], VERSION, requirement)
        return "uv installed the sdist, and pip a git URL"

    def conda(self) -> str:
        shown = matrix.VARIANTS[SHOWN]
        packages = [self.conda_package(name) for name in ("cpu", SHOWN)]
        with scratch() as channel:
            for package in packages:
                (channel / self.platform.conda).mkdir(exist_ok=True)
                shutil.copy(package, channel / self.platform.conda)
            conda.write_index(channel)
            for variant in (matrix.VARIANTS["cpu"], shown):
                with scratch() as folder:
                    build = conda.install(channel, folder / "env", "pytorch=*=cpu*", cuda=variant.cuda)
                    if not build.startswith(f"{variant.conda_label}_"):
                        raise ReleaseError(f"the solver chose {build} where {variant.conda_label} was right.")
                    verify.run_main_job(python_of(folder / "env"), scripts_of(folder / "env"), cuda=variant.cuda or "")
        return ", ".join(package.name for package in packages)

    def publish(self) -> str:
        self.wheels()
        self.source_archive()
        oldest, _, newest = matrix.spanning_cells()
        with scratch() as root, serving(root) as url:
            stage.stage(self.built, root / "staged", [self.platform], f"v{VERSION}", with_conda=False)
            run("git", "init", "--quiet", "--bare", root / "remote")
            publish.to_index(root / "staged", str(root / "remote"), f"{url}/staged/github")
            run("git", "clone", "--quiet", "--branch", publish.INDEX_BRANCH, root / "remote", root / "site")
            version = f"{VERSION}+{SHOWN}"
            for installer, cell in (("pip", oldest), ("uv", newest)):
                self.install_and_run(
                    installer, cell, version, f"awq=={version}", f"--extra-index-url={url}/site/whl/{SHOWN}"
                )
            self.install_and_run("uv", newest, VERSION, only(root / "staged" / "pypi", "*.whl"))
        return f"pip and uv installed awq=={version} from the index; PyPI's wheel installed too"

    def cross(self) -> str:
        for name in cross.TARGETS:
            cross.compile_for(name, self.repository)
        return ", ".join(cross.TARGETS)

    def install_and_run(self, installer: str, cell: matrix.Cell, version: str, *arguments: object) -> None:
        with scratch() as folder:
            python = cells.prepare(folder / "env", cell, self.torch_backend)
            cells.install_keeping_torch(python, *arguments, f"transformers{cell.transformers}", installer=installer)
            if (found := cells.installed(python, "awq")) != version:
                raise ReleaseError(f"{installer} installed awq {found}, not {version}.")
            verify.run_main_job(python, python.parent, cuda=verify.cuda_of(version))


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
    for step in args.steps or [step for step in STEPS if not (folder / f"{step}.passed").exists()]:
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
