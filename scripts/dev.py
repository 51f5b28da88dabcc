#!/usr/bin/env python3
"""Sets up .venv in this checkout, with the kernels built, and runs something in it.

    python3 scripts/dev.py quickstart [ARGUMENT ...]   quantize a small model and talk to it
    python3 scripts/dev.py test [ARGUMENT ...]         pytest
    python3 scripts/dev.py lint                        ruff and mypy
    python3 scripts/dev.py setup                       only set up

It needs only Python and a C++ compiler, installs nothing outside the checkout, and repeats only what is out of date.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(BIN / "python")
PIP = [PYTHON, "-m", "pip", "--disable-pip-version-check"]
# Compiling every module of torch and the rest takes minutes, and few of them are ever imported.
PIP_INSTALL = [*PIP, "install", "--quiet", "--no-compile"]

BUILD_INPUTS = [
    "pyproject.toml",
    "setup.py",
    "CMakeLists.txt",
    "cmake/**/*",
    "awq_common/*",
    "awq_cpu/**/*",
    "awq_cuda/**/*",
]
BUILD_VARIABLES = ["AWQ_CUDA", "TORCH_CUDA_ARCH_LIST", "CMAKE_ARGS", "CXX", "CUDACXX", "CUDA_HOME"]
TYPED_SOURCES = [
    "_awq_command.py",
    "_awq_vllm.py",
    "awq",
    "awq_inference_engine",
    "ci",
    "examples",
    "scripts",
    "setup.py",
]
ALL_EXTRAS = "[bench,data,dev,gguf,interop,serve,test]"

OLDEST_TORCH = (2, 4)
OLDEST_TORCH_OF_TRANSFORMERS_5 = (2, 6)
OLDEST_TORCH_OF_INTEROP = (2, 10)  # With an older one, that extra would replace it.
OLDEST_CARD = (7, 5)
TORCH_INDEX = "https://download.pytorch.org/whl/"
TORCH_CUDA_BUILDS = [(13, 0), (12, 8), (12, 6), (12, 1)]
PYPI_TORCH_CUDA_MAJOR = 13  # Of the Linux build. Those for Windows and macOS have no CUDA.


class Gpu(NamedTuple):
    driver_cuda: tuple[int, ...]
    capabilities: list[str]


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def run(*command: str, **variables: str) -> None:
    path = os.pathsep.join([str(BIN), os.environ.get("PATH", "")])
    code = subprocess.run(command, cwd=ROOT, env={**os.environ, "PATH": path, **variables}).returncode
    if code:
        raise SystemExit(code)


def output(*command: str) -> str:
    """What a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def find_gpu() -> Gpu | None:
    capabilities = re.findall(r"\d+\.\d+", output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"))
    if not capabilities:
        return None
    driver = re.search(r"CUDA[A-Z ]* Version\s*: *([\d.]+)", output("nvidia-smi"))
    return Gpu(release(driver[1]) if driver else (PYPI_TORCH_CUDA_MAJOR, 0), sorted(set(capabilities)))


def create_venv() -> None:
    if not output(*PIP, "--version"):
        say(f"Creating {VENV}")
        run(sys.executable, "-m", "venv", "--clear", str(VENV))


def torch_release() -> tuple[int, ...]:
    return release(output(PYTHON, "-I", "-c", "import importlib.metadata as m; print(m.version('torch'))"))


def has_torch() -> bool:
    return torch_release() >= OLDEST_TORCH


def borrow_torch() -> bool:
    """Lets .venv see the packages of the Python that runs this script, if it has a supported torch."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return False
    query = "import sys, sysconfig; print(sys.implementation.cache_tag, sysconfig.get_path('purelib'), sep='\\n')"
    tag, site_packages = output(PYTHON, "-c", query).splitlines()
    if release(torch.version) < OLDEST_TORCH or tag != sys.implementation.cache_tag:
        return False
    say(f"Using the torch {torch.version} that is already installed")
    # Path files are read in the order of their names, and this checkout must come before any other `awq`.
    Path(site_packages, "zz-borrowed-torch.pth").write_text(f"{torch.locate_file('')}\n", encoding="utf-8")
    return True


def offered_torch(*pip_options: str) -> list[str]:
    """The supported torch versions that pip finds, newest first."""
    listed = re.search(r"Available versions: (.*)", output(*PIP, "index", "versions", "torch", *pip_options))
    return [version for version in (listed[1].split(", ") if listed else []) if release(version) >= OLDEST_TORCH]


def torch_build(gpu: Gpu | None) -> str | None:
    """The build of torch that suits this machine, or None if PyPI's does."""
    if gpu is None:
        return "cpu" if sys.platform == "linux" else None
    if sys.platform == "linux" and gpu.driver_cuda >= (PYPI_TORCH_CUDA_MAJOR,):
        return None
    return next((f"cu{major}{minor}" for major, minor in TORCH_CUDA_BUILDS if (major, minor) <= gpu.driver_cuda), None)


def torch_arguments(build: str) -> list[str] | None:
    """How to ask pip for that build: from the sources that it is set up with, or else from PyTorch's index."""
    for version in offered_torch():
        if version.endswith(f"+{build}"):
            return [f"torch=={version}"]
    for version in offered_torch("--index-url", TORCH_INDEX + build, "--retries=1", "--timeout=15"):
        if version.endswith(f"+{build}"):
            return [f"torch=={version}", "--extra-index-url", TORCH_INDEX + build]
    return None


def provide_torch(gpu: Gpu | None) -> None:
    if has_torch() or borrow_torch():
        return
    build = torch_build(gpu)
    if build is None:
        return
    if arguments := torch_arguments(build):
        say(f"Installing {arguments[0]}")
        run(*PIP_INSTALL, *arguments)
    else:
        say(f"No {build} build of torch can be reached, so pip will take its default one, which may be several GB")


def cuda_settings(gpu: Gpu | None) -> dict[str, str]:
    """Compiles for this machine's cards alone, which saves minutes. The user's own settings win."""
    if "TORCH_CUDA_ARCH_LIST" in os.environ:
        return {}
    cards = [card for card in (gpu.capabilities if gpu else []) if release(card) >= OLDEST_CARD]
    if cards:
        return {"TORCH_CUDA_ARCH_LIST": ";".join(cards)}
    return {} if "AWQ_CUDA" in os.environ else {"AWQ_CUDA": "0"}


def fingerprint(settings: dict[str, str]) -> str:
    digest = hashlib.sha256(repr([settings, [os.environ.get(name) for name in BUILD_VARIABLES]]).encode())
    digest.update(repr([ROOT, shutil.which("nvcc")]).encode())
    for path in sorted(path for pattern in BUILD_INPUTS for path in ROOT.glob(pattern) if path.is_file()):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def requirements(extras: str) -> list[str]:
    """awq with its extras, less whatever doesn't suit the torch that is there."""
    torch = torch_release()
    if OLDEST_TORCH <= torch < OLDEST_TORCH_OF_INTEROP:
        extras = extras.replace(",interop", "")
    limits = ["transformers<5"] if OLDEST_TORCH <= torch < OLDEST_TORCH_OF_TRANSFORMERS_5 else []
    return [f".{extras}", *limits]


def set_up(extras: str = "") -> None:
    gpu = find_gpu()
    settings = cuda_settings(gpu)
    stamp, current = VENV / "awq-build.txt", fingerprint(settings)
    built = stamp.exists() and any(ROOT.glob("awq/_cpu.*")) and has_torch()
    if built and stamp.read_text().startswith(current + extras):
        return
    create_venv()
    provide_torch(gpu)
    say("Installing awq and compiling its kernels")
    stamp.unlink(missing_ok=True)
    # A plain path entry, not an import hook, which any other installed `awq` would come before.
    editable = ["--config-settings=editable_mode=compat", "--editable"]
    run(*PIP_INSTALL, *editable, *requirements(extras), **settings)
    stamp.write_text(current + extras)
    if gpu and not any(ROOT.glob("awq/_cuda.*")):
        say("This machine has a GPU, but the CUDA kernels were not built. docs/install.md says what they need.")


def main(arguments: list[str]) -> None:
    command, rest = (arguments or [""])[0], arguments[1:]
    if command not in ("quickstart", "test", "lint", "setup"):
        print(__doc__)
        raise SystemExit(0 if command in ("-h", "--help") else 2)
    if sys.version_info[:2] < (3, 10):  # noqa: UP036 (This script may be started by any Python.)
        raise SystemExit(f"awq needs Python 3.10 or later, and {sys.executable} is {sys.version.split()[0]}.")

    set_up("" if command == "quickstart" else ALL_EXTRAS)
    if command == "quickstart":
        run(PYTHON, str(ROOT / "examples" / "quickstart.py"), *rest)
    elif command == "test":
        run(PYTHON, "-m", "pytest", *rest)
    elif command == "lint":
        run(PYTHON, "-m", "ruff", "check", ".")
        run(PYTHON, "-m", "ruff", "format", "--check", ".")
        run(PYTHON, "-m", "mypy", *TYPED_SOURCES)
    else:
        say(f"Ready. The commands are in {BIN}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        raise SystemExit(130) from None
