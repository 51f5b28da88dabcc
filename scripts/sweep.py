#!/usr/bin/env python3
"""Quantizes a tiny random model of each causal architecture of the installed transformers, and says what came of it.

    python scripts/sweep.py              all of them, into the table of docs/models.md
    python scripts/sweep.py TYPE...      only these, onto the screen

It exits with 1 if one ends in anything but a result or a refusal, or if fewer than 95% have a result.
"""

import argparse
import logging
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers
from tiny_configs import tiny_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from awq import AutoAWQForCausalLM
from awq.corpus import Corpus
from awq.engine.mirror.checks import UnsupportedError
from awq.engine.mirror.generate import MirroredEngine
from awq.engine.mirror.snapshot import Snapshot
from awq.errors import AWQError
from awq.hf.devices import CPU
from awq.hf.export.skipped import quantized_inputs
from awq.quantize.options import Options
from awq.quantize.run.destination import destination
from awq.quantize.run.distributed import Workers
from awq.quantize.run.stored_job import StoredJob
from awq.quantize.trace.blocks import find_blocks
from awq.support.messages import summary

PAGE = Path(__file__).resolve().parents[1] / "docs" / "models.md"
MARKED = re.compile(r"(<!-- support -->\n).*?(<!-- end -->)", re.DOTALL)
MIN_SHARE = 0.95
# By bits: the median token's error, relative to the original's logits. 4 bits cost most random models about 0.1.
MAX_ERROR = {4: 0.5, 8: 0.1}
SAMPLES, LENGTH = 4, 32
TEXT = torch.randint(3, 200, (16, LENGTH), generator=torch.Generator().manual_seed(0))
PROMPT = TEXT[:1, :16].flip(1)

WORKS, REFUSED, UNBUILT, FAULT = "works", "refused", "not built", "fault"


class Row(NamedTuple):
    model_type: str
    outcome: str
    share: float = 0.0  # of the bytes in its blocks that are quantized
    has_engine: bool = False
    reason: str = ""


@torch.no_grad()
def sweep_one(model_type: str) -> Row:
    try:
        torch.manual_seed(0)
        original = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type)).eval()
        expected = _logits(original)
    except Exception as error:  # of transformers, or of the shrinking
        return Row(model_type, UNBUILT, reason=summary(error))
    with TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        try:
            original.save_pretrained(source)
            try:
                share = _quantize(source, out)
            except AWQError as refusal:
                reason = str(refusal).replace(str(source), "It")
                return Row(model_type, FAULT if "damaged" in reason else REFUSED, reason=reason)
            return Row(model_type, WORKS, share, _check(source, out, expected))
        except Exception as error:  # which is what the sweep is there to find
            return Row(model_type, FAULT, reason=f"{type(error).__name__}: {summary(error)}")


def _quantize(source: Path, out: Path) -> float:
    """As `awq quantize` does."""
    options = Options(effort="fast", samples=SAMPLES, length=LENGTH)
    place, sink = destination(options)
    output, job = place(out, overwrite=False), StoredJob(str(source), options, Workers(CPU))
    with output.claimed():
        result = sink(job, output, Corpus(TEXT)).run()
    shapes = {name: shape for unit in job.plan.units.values() for name, shape in unit.layers.items()}
    total = sum(tensor.numel() for tensor in torch.nn.ModuleList(find_blocks(job.model).values()).parameters())
    return sum(shapes[layer.name].outputs * shapes[layer.name].inputs for layer in result.layers) / total


def _check(source: Path, out: Path, expected: torch.Tensor) -> bool:
    """Raises unless the checkpoint gives the logits of a model that was never saved. Says whether the engine does."""
    loaded = AutoAWQForCausalLM.from_quantized(out, fuse_layers=False, device_map=CPU).model
    logits = _logits(loaded)
    if not quantized_inputs(loaded) or not _errors(logits, _unsaved_logits(source, 4)).max() <= 1e-5:
        raise ValueError("it reloads with other logits")
    # Some random models amplify any change, or send a token to another expert. More bits calm that, and mend no fault.
    error = float(_errors(logits, expected).median())
    if not (error < MAX_ERROR[4] or _errors(_unsaved_logits(source, 8), expected).median() < MAX_ERROR[8]):
        raise ValueError(f"its logits are off by {error:.2f}")
    try:
        Snapshot(loaded)
    except UnsupportedError:
        return False
    if not _errors(MirroredEngine(loaded).logits(PROMPT[0].tolist()), logits[0]).mean() < 1e-2:
        raise ValueError("the engine gives other logits")
    return True


def _unsaved_logits(source: Path, bits: int) -> torch.Tensor:
    model = AutoAWQForCausalLM.from_pretrained(source)
    sizes: dict[str, Any] = {"max_calib_samples": SAMPLES, "max_calib_seq_len": LENGTH}
    model.quantize(bits=bits, calib_data=TEXT, effort="fast", device=CPU, **sizes)
    return _logits(model.model)


def _logits(model: Any) -> torch.Tensor:
    torch.manual_seed(0)  # Reformer draws its hashes anew
    return model(input_ids=PROMPT, use_cache=False).logits.clamp(min=-1e4)


def _errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(found - expected, dim=-1) / torch.linalg.vector_norm(expected, dim=-1)


def table(rows: list[Row]) -> str:
    """Architectures with the same outcome share a line."""
    working = [row for row in rows if row.outcome == WORKS]
    built = [row for row in rows if row.outcome != UNBUILT]
    lines: dict[tuple[bool, int], list[str]] = {}
    for row in working:
        lines.setdefault((row.has_engine, min(int(row.share * 20) * 5, 95)), []).append(f"`{row.model_type}`")
    return "\n".join(
        [
            f"With transformers {transformers.__version__}, {len(working)} of its {len(rows)} causal architectures "
            f"quantize and reload, which is {len(working) / len(rows):.1%}.\n"
            f"The sweep can build {len(built)} of them.\n",
            "| Engine | Quantized | These quantize, and reload with the same logits |\n|---|---|---|",
            *(
                f"| {'Yes' if has_engine else 'No'} | {share}% or more | {', '.join(names)} |"
                for (has_engine, share), names in sorted(lines.items(), reverse=True)
            ),
            "\n| Architecture | Outcome | Why |\n|---|---|---|",
            *(f"| `{row.model_type}` | {row.outcome} | {_cell(row.reason)} |" for row in rows if row.outcome != WORKS),
        ]
    )


def _cell(reason: str) -> str:
    """The cause, without the advice that follows it."""
    advice = r" (It takes models|A newer transformers|You can install).*"
    return re.sub(advice, "", " ".join(reason.split())).replace("|", "/")


def _start_worker() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    chosen = parser.parse_args().types
    with ProcessPoolExecutor(initializer=_start_worker) as pool:
        rows = list(pool.map(sweep_one, chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
    if chosen:
        print(table(rows))
    else:
        text = MARKED.sub(lambda match: f"{match[1]}{table(rows)}\n{match[2]}", PAGE.read_text(encoding="utf-8"))
        PAGE.write_text(text, encoding="utf-8")
    outcomes = [row.outcome for row in rows]
    return int(FAULT in outcomes or outcomes.count(WORKS) < MIN_SHARE * len(rows))


if __name__ == "__main__":
    sys.exit(main())
