"""The names of a model's files, and where its quantization settings lie. This module imports no torch."""

import json
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from awq.errors import CheckpointError
from awq.quant.choices import GPTQ, PER_CHANNEL
from awq.support.messages import summary

CARD = "README.md"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SETTINGS_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' before 0.7
GPTQ_SETTINGS = "quantize_config.json"
SETTINGS_FILES = ("quant_config.json", GPTQ_SETTINGS)
SAFETENSORS = "model.safetensors"
INDEX_SUFFIX = ".index.json"
WEIGHT_FILES = (SAFETENSORS, "pytorch_model.bin")  # in order of preference; each may be an index of shards instead
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
OWN_TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TOKENIZER_FILES = (*OWN_TOKENIZER_FILES, *PROCESSOR_FILES)
MODEL_FILES = (  # those that every new checkpoint writes afresh, or must not inherit
    CONFIG,
    *SETTINGS_FILES,
    *WEIGHT_FILES,
    *(name + INDEX_SUFFIX for name in WEIGHT_FILES),
    "model-*-of-*.safetensors",
    "pytorch_model-*-of-*.bin",
    "gptq_model-*bit*g.*",
    "quantization_config.json",  # AutoRound's copy of the settings
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference
POOLING = "*_Pooling/config.json"  # which shows that a model is one of sentence-transformers' embedders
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
    stated = (section.get(key) for section in sections(config) for key in SETTINGS_KEYS)
    settings = next((each for each in stated if each is not None), None)
    if settings is None:
        return next((read_json(folder / name) for name in SETTINGS_FILES if (folder / name).is_file()), None)
    if isinstance(settings, dict) and settings.get("quant_method") == GPTQ and (folder / GPTQ_SETTINGS).is_file():
        return with_gptq_file(settings, read_json(folder / GPTQ_SETTINGS))
    return settings


def with_gptq_file(settings: dict[str, Any], file: dict[str, Any]) -> dict[str, Any]:
    """GPTQ's own tools read that file, and transformers drops some of its keys when it saves a config."""
    return file | {key: value for key, value in settings.items() if value is not None}


def older_weight_files(settings: object, folder: Path) -> list[str]:
    """Further names that the weights of an early GPTQ checkpoint may have. They are as untrusted as its settings."""
    if not isinstance(settings, dict) or settings.get("quant_method", GPTQ) != GPTQ or "bits" not in settings:
        return []
    usual = f"gptq_model-{settings['bits']}bit-{settings.get('group_size', PER_CHANNEL)}g"
    stems = [stem for stem in (settings.get("model_file_base_name"), usual) if isinstance(stem, str) and stem]
    present = [path.name for path in folder.glob("*.safetensors") if path.name not in ADAPTER_WEIGHTS]
    names = [stem + suffix for stem in stems for suffix in (".safetensors", ".bin")]
    return [*names, *(present if len(present) == 1 else ())]
