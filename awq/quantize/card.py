"""The model card. It is meant to be published, so it holds no path, no calibration text and no time."""

import hashlib
import re
from contextlib import suppress
from typing import Any

import yaml

import awq
from awq.config import INPUT_BITS
from awq.quantize import verdict
from awq.quantize.summary import Summary, counted, grouped

FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
MAX_FRONT_MATTER = 2**16  # characters
MAX_LISTED = 20  # kinds of layer left whole
SEAL = "\n<!-- Written by awq, which replaces this card on overwriting unless it was edited: {} -->\n"


def model_card(summary: Summary) -> str:
    result = summary.evaluation
    concerns, bits = verdict.concerns(result), INPUT_BITS.get(summary.scheme)
    original = f"[{_escape(hub_id)}](https://huggingface.co/{hub_id})" if (hub_id := summary.hub_id) else "the original"
    parts = [
        f"---\n{yaml.safe_dump(_metadata(summary), allow_unicode=True, sort_keys=False)}---",
        f"# {_escape(summary.name)} in 4 bits",
        f"The weights of {original}, quantized with awq {awq.__version__}. The original's licence and limits apply.",
        "## Quality",
        *([f"> **This model may be poor.** {' '.join(concerns)}"] if concerns else []),
        "Against the original, on text that was held out from calibration:",
        _table(
            "Measure",
            {
                "KL divergence": f"{result.kl:.4f} nats",
                "Top-1 agreement": f"{result.top1:.1%}",
                "Perplexity": verdict.perplexity(result.perplexity),
                "The original's perplexity": verdict.perplexity(result.reference_perplexity),
            },
        ),
        "## Settings",
        _table("Setting", summary.facts()),
        *_exceptions(summary),
        "## Use",
        *([_escape(warning)] if (warning := verdict.float16_warning(summary)) else []),
        *([f"Its layers round their inputs to {bits} bits, which only awq can run."] if bits else []),
        "```python\nfrom awq import AutoAWQForCausalLM\n\n"
        'model = AutoAWQForCausalLM.from_quantized("this/model")  # its folder or its hub id\n```',
    ]
    return _sealed("\n\n".join(parts) + "\n")


def is_ours(card: str) -> bool:
    """Whether awq wrote this card and nobody has edited it since."""
    card = card.removeprefix("\ufeff").replace("\r\n", "\n")
    return card == _sealed(card.rpartition(SEAL.partition("{")[0])[0])


def _sealed(body: str) -> str:
    return body + SEAL.format(hashlib.sha256(body.encode(errors="replace")).hexdigest()[:12])


def _metadata(summary: Summary) -> dict[str, Any]:
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", **_inherited(summary.source_card)}
    if summary.hub_id:
        metadata |= {"base_model": summary.hub_id, "base_model_relation": "quantized"}
    return {**metadata, "tags": ["awq", "4-bit"]}


def _inherited(source_card: str | None) -> dict[str, Any]:
    """What stays true of the source's metadata. Its card is untrusted, so only strings and lists of them pass."""
    source = None
    if match := FRONT_MATTER.match((source_card or "")[:MAX_FRONT_MATTER]):
        with suppress(yaml.YAMLError, RecursionError):
            source = yaml.load(match[1], yaml.BaseLoader)  # which keeps Norwegian, "no", a string
    values = {key: source.get(key) for key in INHERITED} if isinstance(source, dict) else {}
    return {
        key: value
        for key, value in values.items()
        if value and all(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))
    }


def _exceptions(summary: Summary) -> list[str]:
    parts = []
    if groups := grouped(summary.left_whole):
        lines = [
            f"- {_escape(names[0] if len(names) == 1 else f'{pattern} ({len(names)} layers)')}: {_escape(reason)}"
            for (pattern, reason), names in groups.items()
        ]
        rest = [f"- and {len(lines) - MAX_LISTED} more"] if len(lines) > MAX_LISTED else []
        parts += ["These layers were left whole:", "\n".join(lines[:MAX_LISTED] + rest)]
    if summary.thin_experts:
        parts.append(f"Few calibration tokens reached {counted(len(summary.thin_experts), 'expert')}.")
    return parts


def _table(heading: str, rows: dict[str, str]) -> str:
    lines = (f"| {_escape(key)} | {_escape(value)} |" for key, value in rows.items())
    return "\n".join([f"| {heading} | Value |", "|---|---|", *lines])


def _escape(text: str) -> str:
    """So that Markdown shows it as it is. An underscore inside a word is already safe."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
