#!/usr/bin/env python3
"""Runs the tests of the plugin inside a real vLLM, which it installs under build/ first.

    python3 scripts/vllm_tests.py VERSION [PYTEST ARGUMENT ...]

With a GPU it installs vLLM as users do. Without one it leaves out vLLM's torch and CUDA libraries, and the tests stand
in for the kernels that its wheel has only for a GPU.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

import dev

FOR_GPUS = re.compile(
    r"torch|nvidia|flashinfer|tilelang|quack|tokenspeed|humming|pynvvideo|nvtx|fastsafetensors|instanttensor", re.I
)
SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"
NEEDS = "import importlib.metadata as m; print(*(r for r in m.requires('vllm') if 'extra ==' not in r), sep='\\n')"


def install(version: str, venv: Path, python: str) -> None:
    pip = [python, "-m", "pip", "--disable-pip-version-check", "install", "--quiet", "--no-compile"]
    dev.run(sys.executable, "-m", "venv", "--clear", str(venv))
    if dev.find_gpu():
        dev.run(*pip, f"vllm=={version}")
    # What this venv lacks comes from .venv: awq, pytest, and without a GPU torch.
    own, borrowed = (Path(dev.output(each, "-c", SITE).strip()) for each in (python, dev.PYTHON))
    (own / "zz-borrowed.pth").write_text(f"import site; site.addsitedir({str(borrowed)!r})\n", encoding="utf-8")
    if not dev.find_gpu():
        dev.run(*pip, "--no-deps", f"vllm=={version}")
        needs = [need for need in dev.output(python, "-c", NEEDS).splitlines() if not FOR_GPUS.match(need)]
        dev.run(*pip, "--no-warn-conflicts", *needs)


def main(arguments: list[str]) -> None:
    if not arguments or not re.fullmatch(r"\d[\w.]*", arguments[0]):
        raise SystemExit(__doc__)
    version, *rest = arguments
    dev.set_up(dev.ALL_EXTRAS)
    venv = dev.ROOT / "build" / f"vllm-{version}"
    python, stamp = str(venv / "bin" / "python"), venv / "installed"
    if not stamp.exists():
        dev.say(f"Installing vLLM {version} in {venv}")
        install(version, venv, python)
        stamp.touch()
    dev.run(python, "-m", "pytest", "tests/plugin", *rest)


if __name__ == "__main__":
    main(sys.argv[1:])
