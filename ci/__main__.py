"""The entry point behind ci/do. Each command is a module with `add_arguments(parser)` and `main(args)`."""

import argparse
import importlib
import sys
from pathlib import Path

COMMANDS = {
    "rehearse": "run a whole release on this machine, publishing to loopback and a local channel",
    "preflight": "check the accounts and settings that publishing needs",
    "plan": "print the jobs of a release, as the workflows read them",
    "wheel": "build, repair and check wheels",
    "sdist": "build and check the source distribution",
    "conda": "build and check conda packages",
    "cross": "compile the sources for Windows, macOS and aarch64",
    "solve": "check that every platform's packages and test cells can be installed",
    "check": "check wheels, sdists and conda packages",
    "cells": "test wheels in fresh environments, by Python and torch version",
    "verify": "test a wheel offline, with the packages that a Python already has",
    "stage": "check that a part of a release is complete, and sort its files by destination",
    "publish": "upload the staged parts to one destination, or do all but that",
    "llama": "install llama.cpp for the tests, and print the folder of its programs",
    "lint": "lint the workflows, the shell scripts and the conda recipe",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="ci/do")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if [name] == sys.argv[1:2]:  # Import no other: `verify` and `preflight` run with nothing installed.
            module = importlib.import_module(f"ci.{name}")
            module.add_arguments(command)
    args = parser.parse_args()
    try:
        module.main(args)
    except importlib.import_module("ci.shell").ReleaseError as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    # Not through PYTHONPATH: a child that inherited it would import the checkout's awq in place of the one under test.
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    main()
