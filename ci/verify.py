"""Tests a wheel outside the checkout. This module needs only the standard library, and no network."""

import argparse
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from ci.shell import ROOT, ReleaseError, path_with, run, scratch

# These test the checkout (its tools, and C++ programs built from its sources), so an installed wheel can't change them.
CHECKOUT_TESTS = ["tests/ci", "tests/native"]


def cuda_of(name: str) -> str:
    """12.1 for a version or a file name with +cu121 in it, and empty for one with no CUDA label."""
    match = re.search(r"\+cu(\d+)(\d)\b", name)
    return f"{match[1]}.{match[2]}" if match else ""


def run_main_job(
    python: Path, scripts: Path, *, cuda: str = "", gpu: bool = False, env: Mapping[str, object] = {}
) -> None:
    env = {**env, "PATH": path_with(scripts)}
    with scratch() as outside:
        found = Path(run(python, "-c", "import awq; print(awq.__file__)", cwd=outside, env=env, capture=True))
        if not found.resolve().is_relative_to(scripts.parent.resolve()):
            raise ReleaseError(f"{python} imports {found}, which is not the awq under test.")
        run(python, ROOT / "ci" / "main_job.py", f"--cuda={cuda}", *(["--gpu"] if gpu else []), cwd=outside, env=env)


def run_suite(
    python: Path, scripts: Path, *arguments: str, checkout: Path = ROOT, env: Mapping[str, object] = {}
) -> None:
    """Runs the tests of `checkout` on the awq that `python` imports."""
    ignored = [f"--ignore={checkout / folder}" for folder in CHECKOUT_TESTS]
    data = os.environ.get("AWQ_TEST_DATA") or ROOT.parent / "shared"
    with scratch() as outside:
        pytest = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", checkout / "tests", *ignored, *arguments]
        run(*pytest, cwd=outside, env={**env, "PATH": path_with(scripts), "AWQ_TEST_DATA": Path(data).absolute()})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL")
    parser.add_argument(
        "--python", type=Path, default=Path(sys.executable), help="one with pip, pytest and awq's needs"
    )
    parser.add_argument(
        "--gpu", action="store_true", help="fail, where the tests would skip, if the CUDA kernels don't run"
    )
    parser.add_argument("--no-suite", action="store_true", help="run the main job alone")
    parser.add_argument("-m", dest="markers", default="", help="as for pytest")
    parser.add_argument("-k", dest="keywords", default="", help="as for pytest")


def main(args: argparse.Namespace) -> None:
    python = args.python.absolute()  # Not resolved: that would leave a virtual environment.
    for wheel in args.wheels:
        with scratch() as site:
            run(python, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site, wheel)
            env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}
            run_main_job(python, site / "bin", cuda=cuda_of(wheel.name), gpu=args.gpu, env=env)
            if not args.no_suite:
                run_suite(python, site / "bin", "-m", args.markers, "-k", args.keywords, env=env)
