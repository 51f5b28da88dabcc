"""Compiles the sources for Windows and aarch64 on x86-64 Linux, so that a portability slip shows before a release.

The CPU extension is linked and inspected. Of the CUDA extension, the objects are compiled: for Windows only those of
the .cpp files, since nvcc accepts no compiler but MSVC there.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

from ci import binary, check, matrix, toolchain
from ci.environments import conda_forge, scripts_of
from ci.matrix import Platform
from ci.shell import ROOT, ReleaseError, only, path_with, run, scratch

CUDA = matrix.VARIANTS["cu128"]  # The oldest toolkit that accepts these compilers.


@dataclass(frozen=True)
class Target:
    cmake_system: str
    compiler: str
    packages: tuple[str, ...]


TARGETS = {
    "linux-aarch64": Target(
        "Linux", "aarch64-conda-linux-gnu-g++", ("gxx_impl_linux-aarch64=14", f"sysroot_linux-aarch64={matrix.GLIBC}")
    ),
    "windows-x86_64": Target("Windows", "x86_64-w64-mingw32-g++", ("gxx_impl_win-64=14",)),
}


def compile_for(name: str, source: Path = ROOT) -> None:
    platform, target = matrix.PLATFORMS[name], TARGETS[name]
    compiler = conda_forge(name, *target.packages) / "bin" / target.compiler
    python = conda_forge(f"python-{name}", f"--platform={platform.conda}", "--no-deps", f"python={matrix.PYTHONS[0]}")
    headers = next(python.glob("include/**/Python.h")).parent
    settings = {"CMAKE_SYSTEM_NAME": target.cmake_system, "CMAKE_CXX_COMPILER": compiler, "Python_INCLUDE_DIR": headers}
    if platform.system == "windows":
        settings["Python_SABI_LIBRARY"] = python / "libs" / "python3.lib"
    with scratch() as tree:
        link_cpu_extension(platform, settings, source, tree)
        compile_cuda_objects(platform, compiler, headers, source, tree)


def link_cpu_extension(platform: Platform, settings: dict[str, object], source: Path, tree: Path) -> None:
    tools = scripts_of(toolchain.builder())
    env = {"PATH": path_with(tools), "AWQ_CUDA": "0"}
    run(tools / "cmake", "-S", source, "-B", tree, "-GNinja", *(f"-D{k}={v}" for k, v in settings.items()), env=env)
    run(tools / "cmake", "--build", tree, env=env)
    path = only(tree / "awq", "_cpu.*")
    module = binary.read(path)
    found = (
        [*check.module_problems(module, "_cpu", platform), *check.abi_problems(path)] if module else ["is not a binary"]
    )
    if found:
        raise ReleaseError(f"{path.name} for {platform.name} {'; '.join(found)}")


def compile_cuda_objects(platform: Platform, compiler: Path, headers: Path, source: Path, tree: Path) -> None:
    toolkit = toolchain.install(matrix.host(), CUDA)
    assert toolkit
    sources = source / "awq_cuda"
    includes = [f"-I{sources}", "-isystem", headers, "-isystem", toolkit / "targets" / "x86_64-linux" / "include"]
    flags = [
        "-std=c++17",
        *includes,
        '-DAWQ_CUDA_ARCHITECTURES=""',
        "-DPy_LIMITED_API=0x030A0000",
        "-c",
        "-o",
        tree / "o",
    ]
    for path in sorted(sources.rglob("*.cpp")):
        run(compiler, *flags, path)
    if platform.system == "linux":
        nvcc = [toolkit / "bin" / "nvcc", "-ccbin", compiler, "-target-dir", "x86_64-linux", "-arch=compute_80"]
        for path in sorted(sources.rglob("*.cu")):
            run(*nvcc, *flags, path)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", choices=list(TARGETS), help="by default, both")


def main(args: argparse.Namespace) -> None:
    for name in [args.platform] if args.platform else TARGETS:
        compile_for(name)
