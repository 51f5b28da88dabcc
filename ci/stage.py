"""The last step before publishing: is the release whole, of one version, and fit? Then it is laid out as

pypi/     the sdist, and each platform's default wheel without its label
github/   the labelled wheels, the sdist and SHA256SUMS
conda/    the conda packages, by subdir
"""

import argparse
import calendar
import shutil
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from ci import check, index, matrix, plan
from ci.matrix import Platform
from ci.shell import ReleaseError, only, run, scratch


def stage(built: Path, out: Path, platforms: Sequence[Platform], tag: str = "", *, with_conda: bool = True) -> None:
    if out.exists():
        raise ReleaseError(f"{out} already exists. Remove it, or name another folder.")
    sdist = only(built, "awq-*.tar.gz")
    version = plan.version_of(tag) if tag else parse_sdist_filename(sdist.name)[1]
    files = expected_files(version, platforms, with_conda)
    if missing := [pattern for pattern in files if not any(built.glob(pattern))]:
        raise ReleaseError(f"release {version} is not complete. {built} lacks:\n  " + "\n  ".join(missing))

    with scratch() as staging:
        (staging / "pypi").mkdir()
        for pattern, destination in files.items():
            (staging / destination).mkdir(parents=True, exist_ok=True)
            shutil.copy(only(built, pattern), staging / destination)
        shutil.copy(sdist, staging / "pypi")
        for platform in platforms:
            without_label(only(staging / "github", platform.wheel_pattern(platform.default)), staging / "pypi")
        for artifact in sorted(path for path in staging.rglob("*") if path.is_file()):
            check.require(artifact)
        sums = [f"{index.sha256(path)}  {path.name}\n" for path in sorted((staging / "github").iterdir())]
        (staging / "github" / "SHA256SUMS").write_text("".join(sums), encoding="utf-8")
        shutil.copytree(staging, out)


def expected_files(version: Version, platforms: Sequence[Platform], with_conda: bool) -> dict[str, str]:
    """A pattern for each file of a release, and the folder that it goes to."""
    files = {f"awq-{version}.tar.gz": "github"}
    for platform in platforms:
        for variant in map(platform.variant, platform.variants):
            files[f"awq-{version}+{variant.name}-{matrix.ABI_TAG}-{platform.tag}.whl"] = "github"
            if with_conda:
                files[f"{platform.conda}/awq-{version}-{variant.conda_label}_*.conda"] = f"conda/{platform.conda}"
    return files


def without_label(wheel: Path, out: Path) -> None:
    """PyPI refuses local versions. Relabelling, not rebuilding, gives it the very binaries that were tested."""
    version = parse_wheel_filename(wheel.name)[1]
    with zipfile.ZipFile(wheel) as archive:
        built_at = calendar.timegm(archive.infolist()[0].date_time)
    with scratch() as folder:
        run(sys.executable, "-m", "wheel", "unpack", "--dest", folder, wheel, capture=True)
        root = folder / f"awq-{version}"
        metadata = (root / f"awq-{version}.dist-info").rename(root / f"awq-{version.public}.dist-info") / "METADATA"
        old, new = (f"Version: {name}".encode() for name in (version, version.public))
        metadata.write_bytes(metadata.read_bytes().replace(old, new, 1))
        run(
            sys.executable,
            "-m",
            "wheel",
            "pack",
            "--dest-dir",
            out,
            root,
            env={"SOURCE_DATE_EPOCH": built_at},
            capture=True,
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("built", type=Path, help="the folder with every platform's artifacts")
    parser.add_argument("out", type=Path)
    parser.add_argument("--tag", default="", help="the tag whose version they must have; by default, the sdist's")


def main(args: argparse.Namespace) -> None:
    stage(args.built, args.out, list(matrix.PLATFORMS.values()), args.tag)
