"""Builds release wheels for this machine's platform from the committed sources."""

import argparse
import dataclasses
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import tomli

from ci import check, matrix, toolchain
from ci.environments import python_of, scripts_of
from ci.matrix import Platform, Variant
from ci.shell import ROOT, ReleaseError, commit_time, only, path_with, run, snapshot


def build(
    variant: Variant,
    out: Path,
    *,
    repository: Path = ROOT,
    cibuildwheel: bool = False,
    architectures: Sequence[str] = (),
) -> Path:
    """Builds, repairs and checks a wheel. One that fails the check never reaches `out`.

    With `architectures` it holds those alone. With only compute_75, for one, a newer card runs an older card's code.
    """
    platform = matrix.host()
    prefix = toolchain.install(platform, variant)
    variables = toolchain.variables(platform, variant, prefix)
    if architectures:
        label = ".".join([variant.name, *architectures]).replace("_", "")
        variant = dataclasses.replace(variant, name=label, architectures=list(architectures))
        variables |= {"AWQ_LOCAL_VERSION": label, "TORCH_CUDA_ARCH_LIST": ";".join(architectures)}
    with snapshot(repository) as source:
        variables["SOURCE_DATE_EPOCH"] = commit_time(source)
        if cibuildwheel or platform.system != "linux":
            with_cibuildwheel(source, variables, prefix)
        else:
            without_container(source, variables, platform)
        wheel = only(source / "wheelhouse", "*.whl")
        check.require(wheel, variant)
        out.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(wheel, out / wheel.name))


def with_cibuildwheel(source: Path, variables: dict[str, str], prefix: Path | None) -> None:
    mount = shlex.quote(f"--volume={prefix}:{prefix}:ro")
    engine = {"CIBW_CONTAINER_ENGINE_LINUX": f"docker; create_args: {mount}"} if sys.platform == "linux" else {}
    run(sys.executable, "-m", "cibuildwheel", "--output-dir", "wheelhouse", cwd=source, env=variables | engine)


def without_container(source: Path, variables: dict[str, str], platform: Platform) -> None:
    """cibuildwheel's steps, without Docker. The toolchain's own glibc is what makes the result a manylinux wheel."""
    builder = toolchain.builder()
    variables = variables | {"PATH": path_with(scripts_of(builder)), "AUDITWHEEL_PLAT": platform.tag}
    run(python_of(builder), "-m", "build", "--wheel", "--no-isolation", cwd=source, env=variables)
    settings = tomli.loads((source / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["cibuildwheel"]["linux"]
    fields = {"wheel": only(source / "dist", "*.whl"), "dest_dir": "wheelhouse"}
    run(*(word.format(**fields) for word in settings["repair-wheel-command"].split()), cwd=source, env=variables)


def parse_target(target: str) -> tuple[Variant, list[str]]:
    name, _, listed = target.partition(":")
    variant, architectures = matrix.host().variant(name), listed.split(",") if listed else []
    if not all(variant.cuda and re.fullmatch(r"(compute|sm)_\d+a?", each) for each in architectures):
        raise ReleaseError(f"'{target}' is not a CUDA variant with architectures, such as cu121:compute_75,sm_86.")
    return variant, architectures


def gpu_test_targets(out: Path) -> list[str]:
    """Each CUDA variant that `out` lacks, and the PTX of the older cards."""
    platform = matrix.host()
    cuda = [name for name in platform.variants if matrix.VARIANTS[name].cuda]
    missing = [name for name in cuda if not any(out.glob(platform.wheel_pattern(name)))]
    return missing + [f"{name}:{ptx}" for name in cuda[:1] for ptx in matrix.JIT_TESTED]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("targets", nargs="*", metavar="VARIANT", help="cpu, cu121, ..., or cu121:compute_75,sm_86")
    parser.add_argument("--for-gpu-tests", action="store_true", help="the CUDA variants not yet in OUT, and PTX alone")
    parser.add_argument("--out", type=Path, default=Path("wheelhouse"))
    parser.add_argument("--cibuildwheel", action="store_true", help="on Linux too, where it needs Docker")


def main(args: argparse.Namespace) -> None:
    targets = args.targets + (gpu_test_targets(args.out) if args.for_gpu_tests else [])
    if not targets:
        raise ReleaseError(f"name a variant to build: {', '.join(matrix.host().variants)}.")
    for variant, architectures in [parse_target(target) for target in targets]:
        print(build(variant, args.out, cibuildwheel=args.cibuildwheel, architectures=architectures))
