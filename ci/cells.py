"""Tests wheels in the matrix's cells: a fresh environment gets its torch first, and then each wheel in turn."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ci import matrix, verify
from ci.environments import uv, venv
from ci.matrix import Cell
from ci.shell import ROOT, ReleaseError, run, say, scratch


def prepare(folder: Path, cell: Cell, torch_backend: str = "") -> Path:
    """An environment as a user has it before installing awq. Returns its interpreter."""
    python = venv(folder, cell.python)
    backend = [f"--torch-backend={torch_backend}"] if torch_backend else []
    uv("pip", "install", "--python", python, *backend, cell.torch_requirement)
    return python


def installed(python: Path, package: str) -> str:
    return run(
        python, "-c", f"import importlib.metadata as m; print(m.version('{package}'))", cwd=python.parent, capture=True
    )


def install_keeping_torch(python: Path, *arguments: object, installer: str = "uv") -> None:
    before = installed(python, "torch")
    env = {"AWQ_CUDA": "0"}  # For a build from source, which shouldn't depend on whether this machine has an nvcc.
    if installer == "uv":
        uv("pip", "install", "--python", python, *arguments, env=env)
    else:
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments, cwd=python.parent, env=env)
    if (after := installed(python, "torch")) != before:
        raise ReleaseError(f"installing awq replaced torch {before} with {after}.")


def test(wheels: Sequence[Path], cell: Cell, *, torch_backend: str = "", checkout: Path = ROOT) -> str:
    """Returns the versions that were tested."""
    with scratch() as folder:
        python = prepare(folder / "env", cell, torch_backend)
        for wheel in wheels:
            install_keeping_torch(python, f"{wheel.resolve()}[bench,test]", f"transformers{cell.transformers}")
            versions = ", ".join(f"{name} {installed(python, name)}" for name in ("awq", "torch", "transformers"))
            say(f"Testing Python {cell.python}, {versions}")
            verify.run_main_job(python, python.parent, cuda=verify.cuda_of(wheel.name))
            verify.run_suite(python, python.parent, checkout=checkout)
    return f"Python {cell.python}, {versions}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL")
    parser.add_argument("--torch", required=True, help="a release in the matrix, such as 2.4, or `latest`")
    parser.add_argument("--python", default="", help="comma-separated; by default, all that this torch has")
    parser.add_argument(
        "--torch-backend", default="", help="a build from PyTorch's index, such as cpu; by default, PyPI's"
    )


def main(args: argparse.Namespace) -> None:
    cells = {cell.python: cell for cell in matrix.cells(args.torch)}
    chosen = args.python.split(",") if args.python else list(cells)
    if unknown := [python for python in chosen if python not in cells]:
        raise ReleaseError(f"torch {args.torch} has no cell for Python {unknown[0]}. It has {', '.join(cells)}.")
    for python in chosen:
        test(args.wheels, cells[python], torch_backend=args.torch_backend)
