"""Builds the source distribution from the committed sources."""

import argparse
import shutil
from pathlib import Path

from ci import check, toolchain
from ci.environments import python_of
from ci.shell import ROOT, only, run, snapshot


def build(out: Path, *, repository: Path = ROOT) -> Path:
    with snapshot(repository) as source:
        run(python_of(toolchain.builder()), "-m", "build", "--sdist", "--no-isolation", "--quiet", cwd=source)
        sdist = only(source / "dist", "*.tar.gz")
        check.require(sdist)
        out.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(sdist, out / sdist.name))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("wheelhouse"))


def main(args: argparse.Namespace) -> None:
    print(build(args.out))
