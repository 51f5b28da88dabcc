"""What every model card that awq writes shares. A seal at its end tells it from text that a person wrote."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import CardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from awq.support.sizes import size

INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
MAX_FRONT_MATTER = 2**16  # characters
MAX_CARD = 10**7  # characters
SEAL = "\n<!-- Written by awq, which replaces this card on overwriting, and keeps what follows this line: {} -->\n"
_EDITED = "0" * 12  # in place of a digest, so that a person's edits still count as theirs
_ANY_SEAL = re.compile(r"\n<!-- Written by awq\b[^\n]*: ([0-9a-f]{12}) -->\n?")


class Card(NamedTuple):
    body: str  # all of it, if it has no seal
    notes: str  # what follows the seal
    is_sealed: bool
    is_intact: bool  # nobody has edited the body since awq wrote it


def read_card(path: Path) -> Card | None:
    if not path.is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_CARD)
    if not (seal := _ANY_SEAL.search(text)):
        return Card(text, "", False, False)
    body = text[: seal.start()]
    return Card(body, text[seal.end() :], True, seal[1] == _digest(body) and len(text) < MAX_CARD)


def sealed(body: str) -> str:
    return body + SEAL.format(_digest(body))


def front_matter(source: Card | None, own: Mapping[str, Any], more_keys: tuple[str, ...] = ()) -> str:
    """A card's metadata, with what stays true of the source's."""
    usual = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    return f"---\n{CardData(**{**usual, **inherited(source, more_keys), **own}).to_yaml()}\n---"


def inherited(source: Card | None, more_keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """What stays true of a card's metadata. That is untrusted, so only strings and lists of them pass."""
    theirs = None
    if match := REGEX_YAML_BLOCK.match(source.body[:MAX_FRONT_MATTER] if source else ""):
        # Every value as a string. The hub's ModelCard reads Norwegian, "no", as false, and one wrong date in the
        # metadata would cost the licence.
        with suppress(yaml.YAMLError, RecursionError):
            theirs = yaml.load(match[2], yaml.BaseLoader)
    values = {key: theirs.get(key) for key in (*INHERITED, *more_keys)} if isinstance(theirs, dict) else {}
    return {
        key: value
        for key, value in values.items()
        if value and all(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))
    }


def restated(card: Card, facts: Mapping[str, str], weight_bytes: int) -> str:
    """Our card of a quantized model, for the same weights in new files."""
    body = re.sub(r"(?m)^\| Weights \| .*?B\b", f"| Weights | {size(weight_bytes)}", card.body)
    for label, value in facts.items():
        body = re.sub(rf"(?m)^\| {label} \|.*", f"| {label} | {value} |", body)
    return (sealed(body) if card.is_intact else body + SEAL.format(_EDITED)) + card.notes


def brief_card(source: Card, kept_as: str, facts: Mapping[str, str], weight_bytes: int) -> str:
    """The card of a checkpoint that awq has not measured. The source's card is kept beside it."""
    parts = [
        front_matter(source, {}, ("base_model",)),
        f"awq wrote this checkpoint from another, which [{escape(kept_as)}]({kept_as}) describes. "
        "That one's licence and limits apply.",
        table("Setting", {**facts, "Weights": size(weight_bytes)}),
    ]
    return sealed("\n\n".join(parts) + "\n")


def table(heading: str, rows: Mapping[str, str]) -> str:
    lines = (f"| {escape(key)} | {escape(value)} |" for key, value in rows.items())
    return "\n".join([f"| {heading} | Value |", "|---|---|", *lines])


def escape(text: str) -> str:
    """The text, escaped so that Markdown shows it as it is. An underscore inside a word is already safe."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _digest(body: str) -> str:
    return hashlib.sha256(body.encode(errors="replace")).hexdigest()[:12]
