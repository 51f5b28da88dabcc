"""A model's files, in a folder or on the hub. Nothing in them is trusted."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from awq.config import QuantConfig
from awq.errors import CheckpointError, InputError
from awq.messages import summary

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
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
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json knows a BOM and UTF-16
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"Can't read {path}: {summary(error)}. Repair it or download it again.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Repair it or download it again.")
    return content


class Checkpoint:
    """A model's folder. Opening one reads its settings only; the weights are fetched and read on demand."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        self.folder = Path(name).expanduser().absolute()
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            if self.folder.exists():
                raise CheckpointError(f"{name} is a file. Give the folder that holds the model's {CONFIG}.")
            indexes = [weights + INDEX_SUFFIX for weights in WEIGHT_FILES]
            self._fetch(CONFIG, GENERATION_CONFIG, *SETTINGS_FILES, *TOKENIZER_FILES, *indexes)
        if not (self.folder / CONFIG).is_file():
            raise CheckpointError(f"{name} has no {CONFIG}. Give a model in the format that transformers saves.")
        self.config = read_json(self.folder / CONFIG)

    @property
    def is_quantized(self) -> bool:
        return self._settings() is not None

    def quant_config(self) -> QuantConfig | None:
        """None for a model that is not quantized; an error for one in a format that isn't AWQ GEMM."""
        if (settings := self._settings()) is None:
            return None
        try:
            config = QuantConfig.from_checkpoint(settings)
        except InputError as error:
            raise CheckpointError(f"Can't load {self.name}: {error}") from error
        if config.group_size is None:
            raise CheckpointError(f"Can't load {self.name}: its quantization settings have no group_size. Add it.")
        return config

    def tensors(self) -> dict[str, Tensor]:
        """Every stored tensor, mapped from disk: none takes memory until it is used."""
        tensors: dict[str, Tensor] = {}
        for path in self._weight_files():
            for name, tensor in _map_tensors(path):
                if name in tensors:
                    raise CheckpointError(f"{self.name} holds {name} in two shards. Download the model again.")
                tensors[name] = tensor
        return tensors

    def copy_tokenizer(self, destination: Path) -> None:
        """Without the BOM that a Windows editor adds, which transformers can't read."""
        for name in TOKENIZER_FILES:
            if (self.folder / name).is_file():
                (destination / name).write_bytes((self.folder / name).read_bytes().removeprefix(codecs.BOM_UTF8))

    def _settings(self) -> object:
        for section in (self.config, self.config.get("text_config")):
            if isinstance(section, dict) and section.get("quantization_config") is not None:
                return section["quantization_config"]
        files = [self.folder / name for name in SETTINGS_FILES]
        return next((read_json(path) for path in files if path.is_file()), None)

    def _weight_files(self) -> list[Path]:
        for weights in WEIGHT_FILES:
            self._fetch(weights)
            if (self.folder / weights).is_file():
                return [self.folder / weights]
            if (index := self.folder / (weights + INDEX_SUFFIX)).is_file():
                shards = _shard_names(index)
                self._fetch(*shards)
                if missing := [shard for shard in shards if not (self.folder / shard).is_file()]:
                    raise CheckpointError(f"{self.name} lacks the shard {missing[0]}. Download the model again.")
                return [self.folder / shard for shard in shards]
        raise CheckpointError(f"{self.name} has no {' or '.join(WEIGHT_FILES)}. Download the model's weights.")

    def _fetch(self, *files: str) -> None:
        """Bring those of the files that the hub has into its cache."""
        if not self._on_hub:
            return
        from huggingface_hub import errors, snapshot_download

        missing = f"There is no folder {self.name}"
        try:
            self.folder = Path(snapshot_download(self.name, allow_patterns=list(files)))
        except errors.HFValidationError as error:
            raise CheckpointError(f"{missing}. Give a model's folder, or a hub id such as owner/name.") from error
        except Exception as error:  # the hub's errors come from one of several HTTP libraries, by version
            raise CheckpointError(
                f"{missing}, and the hub gave no model of that name ({summary(error)}). "
                "Check the name and the connection; a private or gated model needs `hf auth login`."
            ) from error


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to file names. Download the model again.")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        # A Windows path knows both separators and drives, so this holds on every system.
        if PureWindowsPath(shard).name != shard or shard in ("", "..") or not shard.isprintable():
            raise CheckpointError(f"{index} names the shard {shard!r}, which is not a file in its folder. Refused.")
    return shards


def _map_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                names = file.keys()
                yield from ((name, file.get_tensor(name)) for name in names)
            return
        for name, tensor in torch.load(path, map_location="cpu", weights_only=True, mmap=True).items():
            if not isinstance(name, str) or not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
                raise TypeError(f"{name!r} is not a plain tensor")
            yield name, tensor
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(
            f"{path} is truncated, damaged or holds more than tensors ({summary(error)}). Download or copy it again."
        ) from error
