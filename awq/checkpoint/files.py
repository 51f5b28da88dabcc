"""The names of a model's files, and where its quantization settings lie. This module imports no torch."""

import json
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from awq.errors import CheckpointError
from awq.support.messages import summary

CARD = "README.md"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SETTINGS_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' before 0.7
SETTINGS_FILES = ("quant_config.json", "quantize_config.json")
SAFETENSORS = "model.safetensors"
INDEX_SUFFIX = ".index.json"
WEIGHT_FILES = (SAFETENSORS, "pytorch_model.bin")  # in order of preference; each may be an index of shards instead
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
MODEL_FILES = (  # those that every new checkpoint writes afresh, or must not inherit
    CONFIG,
    *SETTINGS_FILES,
    *WEIGHT_FILES,
    *(name + INDEX_SUFFIX for name in WEIGHT_FILES),
    "model-*-of-*.safetensors",
    "pytorch_model-*-of-*.bin",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
CODE_FILES = ("*.py", "*.tiktoken")  # what a model's own code needs to run
OVERFLOWS_FLOAT16 = "awq_overflows_float16"  # a key of config.json
MAX_JSON = 100_000_000  # bytes; the index of a model with 400 experts in each of 60 layers has 25 million


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches a path within a checkpoint. As on the hub, `*` matches a slash too."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON:
            raise ValueError(f"it has more than {MAX_JSON:,} bytes")
        content = json.loads(path.read_bytes())  # from bytes, json knows a BOM and UTF-16
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Can't read {path}: {summary(error)}. Repair it or download it again.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Repair it or download it again.")
    return content


def sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The parts of a config.json that may describe the language model: its top, and a multimodal model's text part."""
    return (section for section in (config, config.get("text_config")) if isinstance(section, dict))


def find_settings(config: dict[str, Any], folder: Path) -> object:
    """A model's quantization settings, in its config or else in a file of their own. None if it has none."""
    for section in sections(config):
        for key in SETTINGS_KEYS:
            if section.get(key) is not None:
                return section[key]
    return next((read_json(folder / name) for name in SETTINGS_FILES if (folder / name).is_file()), None)
