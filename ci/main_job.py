"""Runs the main job through the installed `awq` command, with no network: quantize a tiny model, generate, evaluate.

Run it with the Python under test. The conda recipe's test runs it too, so it imports nothing from ci/.
"""

import argparse
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
MAX_KL = 0.05  # Quantizing the tiny model costs about 0.005. With its weights scrambled, the KL is over 1.


def write_inputs(model: Path, text: Path) -> None:
    sys.path.append(str(TESTS))
    tiny = importlib.import_module("support.tiny")
    tiny.save_tiny(model)
    text.write_text(tiny.prose(seed=0), encoding="utf-8")


def awq(*arguments: object) -> str:
    done = subprocess.run(
        [shutil.which("awq") or "awq", *map(str, arguments)], capture_output=True, encoding="utf-8", errors="replace"
    )
    expect(
        done.returncode == 0, f"`awq {arguments[0]}` ended with status {done.returncode}:\n{done.stdout}{done.stderr}"
    )
    return done.stdout


def expect(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"error: {failure}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", default="", metavar="X.Y", help="demand a CUDA extension from this toolkit")
    parser.add_argument("--gpu", action="store_true", help="demand that the CUDA kernels run")
    args = parser.parse_args()

    report = json.loads(awq("doctor", "--json"))
    cpu, cuda = report["backends"]["cpu"], report["backends"]["cuda"]
    expect(report["ok"] and cpu["ok"], f"the CPU kernels don't run: {cpu}")
    expect(not args.cuda or (cuda["loaded"] and cuda["toolkit"].startswith(args.cuda)), f"not CUDA {args.cuda}: {cuda}")
    expect(not args.gpu or cuda["ok"], f"the CUDA kernels don't run: {cuda}")

    with tempfile.TemporaryDirectory() as folder:
        model, quantized, text = (Path(folder, name) for name in ("model", "quantized", "text.txt"))
        write_inputs(model, text)
        amount = ["--samples", 16, "--seq-len", 64]
        awq("quantize", model, quantized, "--calib", text, *amount)
        answer = awq("generate", quantized, "--prompt", "the river", "--max-new-tokens", 8).strip()
        kl = json.loads(awq("eval", quantized, "--reference", model, "--text", text, *amount, "--json"))["kl"]
    expect(answer, "the quantized model wrote nothing")
    expect(0 < kl < MAX_KL, f"the quantized model's KL is {kl}, not under {MAX_KL}")
    print(f"The main job ran: awq {report['version']}, Python {sys.version.split()[0]}, KL {kl:.4f}")


if __name__ == "__main__":
    main()
