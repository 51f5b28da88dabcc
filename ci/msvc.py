"""Compiles the sources as MSVC would see them: with its predefined macros, and against a toolkit's Windows headers.

MSVC and its standard library run only on Windows, so MinGW reads the .cpp files and Linux's nvcc the .cu files. That
finds what a macro hides or changes. It can't find a fault of MSVC's own parser.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ci import matrix, toolchain
from ci.environments import scripts_of, uv
from ci.matrix import Variant
from ci.shell import ReleaseError, cache, path_with, run, say, scratch

MOST_ALIGNMENT = 64  # MSVC refuses a parameter that asks for more (C2719).
# These are for nvcc's own front end, which is Linux's here, so they are read with its macros.
NVCC_HEADERS = ["crt/host_config.h", "builtin_types.h", "crt/common_functions.h", "crt/device_functions.h"]


def check(variant: Variant, mingw: Path, python_headers: Path, source: Path) -> None:
    """Checks the extension that a variant adds: the CUDA one, or for the CPU variant the CPU one."""
    say(f"Compiling +{variant.name} with the macros of MSVC {variant.msvc}")
    prefix = toolchain.install(matrix.host(), variant) if variant.cuda else None
    variables = toolchain.variables(matrix.host(), variant, prefix)
    folder = source / ("awq_cuda" if variant.cuda else "awq_cpu")
    toolkit = [f"-I{path}" for path in windows_headers(variant)] if variant.cuda else []
    for path, command in commands(source, variables).items():
        if not path.is_relative_to(folder):
            continue
        if not re.search(r"/(permissive-|Zc:lambda(?!-))", command):
            raise ReleaseError(f"MSVC would read {path.name} with its old rules for lambdas (C3493). Add /Zc:lambda.")
        with scratch() as work:
            flags = ["-std=c++17", "-w", f"-I{folder}", '-DAWQ_CUDA_ARCHITECTURES=""', "-DPy_LIMITED_API=0x030A0000"]
            as_msvc = [
                f"-DAWQ_MSC_VER={variant.msvc.replace('14.', '19')}",
                f"-DAWQ_CPLUSPLUS={'201703L' if '/Zc:__cplusplus' in command else '199711L'}",
                f"-I{work}",
                *toolkit,
            ]
            if path.suffix == ".cpp":
                (work / "first.h").write_text(prelude(folder, path), encoding="utf-8")
                run(mingw, *flags, *as_msvc, f"-I{python_headers}", "-include", work / "first.h", "-fsyntax-only", path)
                continue
            # nvcc includes cuda_runtime.h before anything else, so the prelude takes that name.
            first = prelude(folder, path, *NVCC_HEADERS) + "#include_next <cuda_runtime.h>\n"
            (work / "cuda_runtime.h").write_text(first, encoding="utf-8")
            nvcc = [variables["CUDACXX"], "-ccbin", variables["CXX"], *flags, "-arch=compute_75", "--ptx"]
            run(*nvcc, *as_msvc, "-o", work / "windows.ptx", path)
            run(*nvcc, "-o", work / "linux.ptx", path)
            windows, linux = ((work / f"{name}.ptx").read_text(encoding="utf-8") for name in ("windows", "linux"))
            if problem := next(parameter_problems(windows, linux), None):
                raise ReleaseError(f"with MSVC and CUDA {variant.cuda}, a kernel of {path} {problem}.")


def commands(source: Path, variables: dict[str, str]) -> dict[Path, str]:
    """Each source file, and its command with the options that the CMake files give to MSVC."""
    builder = scripts_of(toolchain.builder())
    with scratch() as tree:
        options = ["-GNinja", "-DMSVC=ON", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
        env = variables | {"PATH": path_with(builder)}
        run(builder / "cmake", "-S", source, "-B", tree, *options, env=env, capture=True)
        entries = json.loads((tree / "compile_commands.json").read_text(encoding="utf-8"))
    return {Path(entry["file"]): entry["command"] for entry in entries}


def windows_headers(variant: Variant) -> list[Path]:
    """The include folders of NVIDIA's wheels for Windows, which took other names with CUDA 13."""
    names = ["cuda-runtime", "cuda-crt", "cuda-cccl"]
    if str(variant.cuda).startswith("12."):
        names = ["cuda-runtime-cu12", "cuda-nvcc-cu12", "cuda-cccl-cu12"]
    target = cache() / "windows-headers" / variant.name
    packages = [f"nvidia-{name}=={variant.cuda}.*" for name in names]
    uv("pip", "install", "--no-deps", "--python-platform=windows", "--target", target, *packages)
    return sorted(target.glob("nvidia/*/include"))


def prelude(folder: Path, path: Path, *more: str) -> str:
    """Includes the system's headers that `path` may need, which are written for GCC, and then changes the macros."""
    headers = sorted([*folder.rglob("*.*h"), *folder.with_name("awq_common").glob("*.h")])
    text = "".join(file.read_text(encoding="utf-8") for file in [path, *headers])
    system = [name for name in re.findall(r"#include <(.+)>", text) if not name.startswith(("cuda", "cpuid"))]
    includes = [f"#if __has_include(<{name}>)\n#include <{name}>\n#endif\n" for name in dict.fromkeys([*system, *more])]
    return "".join(["#pragma once\n", *includes, f'#include "{Path(__file__).with_suffix(".h")}"\n'])


def parameter_problems(windows_ptx: str, linux_ptx: str) -> Iterator[str]:
    """The GPU tests run on Linux, so a kernel's parameters must lie on Windows as they do there."""
    for (alignment, size), (tested, tested_size) in zip(structs(windows_ptx), structs(linux_ptx), strict=True):
        if alignment > MOST_ALIGNMENT:
            yield f"has a parameter aligned to {alignment} bytes, which MSVC refuses (C2719)"
        elif (alignment, size) != (min(tested, MOST_ALIGNMENT), tested_size):
            yield f"has a parameter of {size} bytes aligned to {alignment}, and on Linux {tested_size} to {tested}"


def structs(ptx: str) -> list[tuple[int, int]]:
    """The alignment and size of each parameter that is a struct."""
    return [(int(a), int(b)) for a, b in re.findall(r"\.param \.align (\d+) \.b8 \w+_param_\d+\[(\d+)\]", ptx)]
