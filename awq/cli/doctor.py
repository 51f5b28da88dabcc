"""Say which kernels loaded, run each once, and name the fix for what didn't."""

import argparse
import json
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from _awq_command import clash
from _awq_vllm import METHOD
from awq.support.messages import summary, torch_too_old
from awq.support.version import version


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    report = _examine()
    sys.stdout.write((json.dumps(report) if args.json else "\n".join(_describe(report))) + "\n")
    return 0 if report["ok"] else 1


def _examine() -> dict[str, Any]:
    report: dict[str, Any] = {"version": version(), "python": platform.python_version()}
    report.update(platform=platform.platform(), torch=None, transformers=None, vllm=None, backends={})
    problems = [problem] if (problem := clash()) else []
    try:
        import torch
    except Exception as error:  # a broken install can raise anything
        problems.append(f"torch doesn't import: {summary(error)}. Reinstall torch.")
    else:
        from awq.ops import diagnose

        report.update(torch=torch.__version__, backends={"cpu": diagnose.check_cpu(), "cuda": diagnose.check_cuda()})
        problems += [part["problem"] for part in report["backends"].values() if part["needed"] and not part["ok"]]
        problems += _check_transformers(report)
        report["vllm"] = _check_vllm()
    return {"ok": not problems, **report, "problems": problems}


def _check_transformers(report: dict[str, Any]) -> list[str]:
    try:
        import transformers
    except Exception as error:
        return [f"transformers doesn't import: {summary(error)}. Reinstall transformers."]
    report["transformers"] = transformers.__version__
    return [] if transformers.is_torch_available() else [torch_too_old(transformers.__version__, report["torch"])]


def _check_vllm() -> dict[str, Any] | None:
    """It is imported in another process, since it logs to stdout. awq needs no vLLM, so a misfit is no problem."""
    try:
        release = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None
    done = subprocess.run([sys.executable, "-m", "_awq_vllm"], capture_output=True, text=True, errors="replace")
    reason = done.stderr.strip().rpartition("\n")[2] or f"Importing it ended with the status {done.returncode}."
    return {"version": release, "misfit": reason if done.returncode else None}


def _describe(report: dict[str, Any]) -> Iterator[str]:
    yield f"awq {report['version']}, Python {report['python']}, {report['platform']}"
    yield f"torch {report['torch']}, transformers {report['transformers']}"
    for name, backend in report["backends"].items():
        status = "ok" if backend["ok"] else "FAILED" if backend["needed"] else f"not in use. {backend['problem']}"
        yield f"\n{name.upper()} kernels: {status}"
        yield from (f"  {line}" for line in _details(backend))
    if vllm := report["vllm"]:
        yield f"\nvLLM {vllm['version']}: {vllm['misfit'] or f'the plugin fits. Give it --quantization {METHOD}.'}"
    yield from (f"\nProblem: {problem}" for problem in report["problems"])


def _ran(device: dict[str, Any]) -> str:
    return f"ran {', '.join(device['kernels'])} in {', '.join(device['dtypes'])}"


def _details(backend: dict[str, Any]) -> Iterator[str]:
    if "instruction_set" in backend:
        yield f"{backend['processor']}: {backend['instruction_set']}, on {backend['threading']}"
        yield _ran(backend)
    if "toolkit" in backend:
        yield f"built with CUDA {backend['toolkit']} for {', '.join(backend['architectures'])}"
        yield f"driver: CUDA {backend['driver']}" if backend["driver"] else "driver: none"
        for index, gpu in enumerate(backend["devices"]):
            result = "FAILED" if gpu["problem"] else f"code for {gpu['code']}, {_ran(gpu)}"
            yield f"cuda:{index} {gpu['name']} ({gpu['capability']}): {result}"
