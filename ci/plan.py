"""Turns the matrix into the workflows' jobs, as `name=JSON` lines for $GITHUB_OUTPUT."""

import argparse
import json
import re

from packaging.version import Version

from ci import matrix
from ci.shell import ReleaseError

Jobs = dict[str, list[dict[str, str]]]

RELEASE_TAG = re.compile(r"v(\d+\.\d+\.\d+(?:(?:a|b|rc)\d+)?(?:\.post\d+)?)")


def version_of(tag: str) -> Version:
    match = RELEASE_TAG.fullmatch(tag)
    if not match or str(Version(match[1])) != match[1]:
        raise ReleaseError(f"'{tag}' is not a release tag. Write it as v1.2.3, v1.2.3rc1 or v1.2.3.post1.")
    return Version(match[1])


def jobs(scope: str) -> Jobs:
    """`release` is everything; `push` and `weekly` take each platform's CPU wheel to fewer cells."""
    torches = {"release": matrix.TORCHES, "push": [matrix.TORCHES[0], matrix.TORCHES[-1]], "weekly": ["latest"]}[scope]
    builds, tests = [], []
    for platform in matrix.PLATFORMS.values():
        where = {"platform": platform.name, "runner": platform.runner}
        builds += [where | {"variant": name} for name in platform.variants if scope == "release" or name == "cpu"]
        for torch in torches:
            pythons = [cell.python for cell in matrix.cells(torch)]
            if scope == "push":
                pythons = pythons[:1] if torch == matrix.TORCHES[0] else pythons[-1:]
            tests.append(where | {"torch": torch, "python": ",".join(pythons)})
    return {"builds": builds, "tests": tests}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scope", choices=["release", "push", "weekly"], default="release")
    parser.add_argument("--tag", default="", help="stop here if this is not a release tag")


def main(args: argparse.Namespace) -> None:
    if args.tag:
        version_of(args.tag)
    for name, entries in jobs(args.scope).items():
        print(f"{name}={json.dumps(entries)}")
