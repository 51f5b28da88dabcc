"""The model card. It is meant to be published, so it holds no path, no calibration text and no time."""

from typing import Any

from awq.checkpoint.card import Card, escape, front_matter, inherited, sealed, table
from awq.hf.tasks import Task
from awq.quant.choices import SCHEMES
from awq.quantize.report import verdict
from awq.quantize.report.agreement import Agreement
from awq.quantize.report.result import Result, counted, grouped
from awq.support.version import version

MAX_LISTED = 20  # kinds of skipped layer
GGUF_METADATA: dict[str, Any] = {"library_name": "gguf", "tags": ["gguf"]}


def model_card(result: Result, source: Card | None = None) -> str:
    evaluation = result.evaluation
    concerns = verdict.concerns(evaluation)
    original = f"[{escape(hub_id)}](https://huggingface.co/{hub_id})" if (hub_id := result.hub_id) else "the original"
    lineage = {"base_model": hub_id, "base_model_relation": "quantized"} if hub_id else {}
    kind: dict[str, Any] = {"tags": ["awq", f"{result.bits}-bit" if result.bits else "mixed-precision"]}
    kind |= {} if "pipeline_tag" in inherited(source) else {"pipeline_tag": result.task.tag}
    intervals = "" if isinstance(evaluation, Agreement) else ", with 95% intervals"
    parts = [
        front_matter(source, lineage | (GGUF_METADATA if result.is_gguf else kind)),
        f"# {escape(result.title)}",
        f"The weights of {original}, quantized with awq {version()}. The original's licence and limits apply.",
        "## Quality",
        *([f"> **This model may be poor.** {' '.join(concerns)}"] if concerns else []),
        f"Against the original, on text that was held out from calibration{intervals}:",
        table("Measure", verdict.figures(evaluation)),
        "## Settings",
        table("Setting", result.facts()),
        *_exceptions(result),
        "## Use",
        *_use(result),
    ]
    return sealed("\n\n".join(parts) + "\n")


def _use(result: Result) -> list[str]:
    if result.is_gguf:
        return ["The file runs in llama.cpp and in programs built on it.", "```sh\nllama-server --model FILE.gguf\n```"]
    bits = SCHEMES[result.scheme]
    auto = result.task.auto_class
    imports, call = (
        ("from awq import AutoAWQForCausalLM", "AutoAWQForCausalLM.from_quantized")
        if result.task is Task.GENERATION
        else (f"import awq\nfrom transformers import {auto}", f"{auto}.from_pretrained")
    )
    return [
        *([escape(warning)] if (warning := verdict.float16_warning(result)) else []),
        *([f"Its layers round their inputs to {bits} bits, which only awq can run."] if bits else []),
        f'```python\n{imports}\n\nmodel = {call}("this/model")  # its folder or its hub id\n```',
    ]


def _exceptions(result: Result) -> list[str]:
    parts = []
    if groups := grouped(result.skipped):
        lines = [
            f"- {escape(names[0] if len(names) == 1 else f'{pattern} ({len(names)} layers)')}: {escape(reason)}"
            for (pattern, reason), names in groups.items()
        ]
        rest = [f"- and {len(lines) - MAX_LISTED} more"] if len(lines) > MAX_LISTED else []
        parts += ["These layers were skipped, and stay unquantized:", "\n".join(lines[:MAX_LISTED] + rest)]
    if result.thin_experts:
        parts.append(f"Few calibration tokens reached {counted(len(result.thin_experts), 'expert')}.")
    return parts
