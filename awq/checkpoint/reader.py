"""A model's files, in a folder or on the hub. Nothing in them is trusted."""

from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from awq.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CODE_FILES,
    CONFIG,
    GENERATION_CONFIG,
    INDEX_SUFFIX,
    POOLING,
    SETTINGS_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    WEIGHT_FILES,
    find_settings,
    older_weight_files,
    read_json,
)
from awq.checkpoint.repository import NO_GGUF, Repository
from awq.checkpoint.scaled import is_scaled, widened
from awq.checkpoint.tensors import StoredTensor, list_tensors
from awq.errors import CheckpointError, InputError
from awq.formats import PART_NAMES
from awq.formats.base import FLOATS
from awq.formats.config import QuantConfig
from awq.quant.choices import is_gguf
from awq.support.messages import get_logger

logger = get_logger(__name__)

HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only", "etag_timeout", "max_workers")
MAX_NAME = 256  # characters of the name of an adapter's model
_BASE = "base_model_name_or_path"


class Checkpoint:
    """A model's folder. Opening one reads its settings only; the weights are fetched and read on demand.

    A folder with only an adapter stands for the model that its config names, with that adapter.
    `weights_file` names the weights if they have an unusual name. `hub` takes `HUB_OPTIONS`.
    """

    def __init__(
        self,
        name: str | Path,
        *,
        trust_remote_code: bool = False,
        weights_file: str | None = None,
        subfolder: str | None = None,
        **hub: Any,
    ) -> None:
        if name == "":  # as from a shell variable that was never set; a Path would take it for "."
            raise InputError("The model's name is empty. Give a folder or a hub id.")
        if unknown := [option for option in hub if option not in HUB_OPTIONS]:
            raise InputError(f"There is no download option {unknown[0]!r}. There are {', '.join(HUB_OPTIONS)}.")
        if weights_file and not _is_file_name(weights_file):
            raise InputError(f"{weights_file!r} must be the name of a file in the model's folder.")
        self.name = str(name)
        self.trust_remote_code = trust_remote_code
        self._weight_names: tuple[str, ...] = (weights_file,) if weights_file else WEIGHT_FILES
        self.files = self._opened(Repository(name, subfolder, hub))  # those of the config and the weights
        self.adapter = self.files if self.files.has(ADAPTER_CONFIG) else None
        if self.adapter is not None and not self.files.has(CONFIG):
            self.files = self._open_base(self.adapter, hub)
        if not self.files.has(CONFIG):
            if any(map(is_gguf, (*self.files.unfetched(), *self.folder.glob("*")))):
                raise CheckpointError(f"{name} holds GGUF files, {NO_GGUF}")
            raise CheckpointError(f"{name} has no {CONFIG}. Give a model in the format that transformers saves.")
        self.config = read_json(self.folder / CONFIG)
        if not weights_file:
            older = older_weight_files(find_settings(self.config, self.folder), self.folder)
            self._weight_names = tuple(dict.fromkeys((*WEIGHT_FILES, *filter(_is_file_name, older))))
        self.weight_bytes = 0  # of the files, once `tensors` has listed them
        self._tensors: dict[str, StoredTensor] | None = None

    @property
    def folder(self) -> Path:
        return self.files.folder

    @property
    def repositories(self) -> list[Repository]:
        """Where its files are. Those of an adapter that lies apart come last, and replace their namesakes."""
        return list(dict.fromkeys((self.files, self.adapter or self.files)))

    @property
    def tokenizer_files(self) -> Repository:
        """Training an adapter may have changed the tokenizer."""
        return next((each for each in self.repositories[1:] if any(map(each.has, VOCABULARY_FILES))), self.files)

    @property
    def has_pooling(self) -> bool:
        return any(self.folder.glob(POOLING))

    @property
    def is_quantized(self) -> bool:
        """A release in FP8 or MXFP4 doesn't count, since it is read as a dense model."""
        return (settings := find_settings(self.config, self.folder)) is not None and not is_scaled(settings)

    def quant_config(self) -> QuantConfig | None:
        """The quantization settings, or None for a dense model. A format that awq doesn't read is an error."""
        if not self.is_quantized:
            return None
        try:
            return QuantConfig.from_checkpoint(find_settings(self.config, self.folder))
        except InputError as error:
            raise CheckpointError(f"Can't load {self.name}: {error}") from error

    def weight_files(self) -> list[Path]:
        for weights in self._weight_names:
            self.files.fetch(weights, weights + INDEX_SUFFIX)
            if (self.folder / weights).is_file():
                return [self.folder / weights]
            if (index := self.folder / (weights + INDEX_SUFFIX)).is_file():
                shards = _shard_names(index)
                self.files.fetch(*shards)
                if missing := [shard for shard in shards if not (self.folder / shard).is_file()]:
                    raise CheckpointError(f"{self.name} lacks the shard {missing[0]}. Download the model again.")
                return [self.folder / shard for shard in shards]
        raise CheckpointError(f"{self.name} has no {' or '.join(self._weight_names)}. Download the model's weights.")

    def has_weights_at_hand(self) -> bool:
        """Whether `weight_files` would find them all with nothing to fetch."""
        for weights in self._weight_names:
            if (self.folder / weights).is_file():
                return True
            if (index := self.folder / (weights + INDEX_SUFFIX)).is_file():
                return all((self.folder / shard).is_file() for shard in _shard_names(index))
        return False

    def adapter_files(self) -> list[Path]:
        """The config and the weights of the adapter, if there is one."""
        if (adapter := self.adapter) is None:
            return []
        for weights in ADAPTER_WEIGHTS:
            adapter.fetch(weights)
            if adapter.has(weights):
                return [adapter.folder / ADAPTER_CONFIG, adapter.folder / weights]
        raise CheckpointError(
            f"{self.name} has {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS[0]}. Add the adapter's weights, or remove "
            "its config."
        )

    def tensors(self) -> dict[str, StoredTensor]:
        """Every stored tensor, by its name on disk. Only the files' headers are read."""
        if self._tensors is None:
            tensors: dict[str, StoredTensor] = {}
            files = self.weight_files()
            for shard in map(list_tensors, files):
                if repeated := sorted(shard.keys() & tensors.keys()):
                    raise CheckpointError(f"{self.name} holds {repeated[0]} in two shards. Download the model again.")
                tensors.update(shard)
            if is_scaled(settings := find_settings(self.config, self.folder)):
                tensors = widened(tensors, settings, self.name)
            self._tensors, self.weight_bytes = tensors, sum(path.stat().st_size for path in files)
        return self._tensors

    def stored_dtype(self) -> torch.dtype:
        """The type of most unquantized weights. A config's own word on it is often missing or wrong."""
        sizes: Counter[torch.dtype] = Counter()
        for name, tensor in self.tensors().items():
            if tensor.dtype in FLOATS and name.rpartition(".")[2] not in PART_NAMES:
                sizes[tensor.dtype] += tensor.nbytes // tensor.dtype.itemsize
        if not sizes:
            raise CheckpointError(f"{self.name} holds no 16-bit or 32-bit weights. Download the model again.")
        return sizes.most_common(1)[0][0]

    def _opened(self, files: Repository) -> Repository:
        indexes = [weights + INDEX_SUFFIX for weights in self._weight_names]
        code = CODE_FILES if self.trust_remote_code else ()
        files.fetch(GENERATION_CONFIG, POOLING, *SETTINGS_FILES, *TOKENIZER_FILES, *indexes, *code)
        return files

    def _open_base(self, adapter: Repository, hub: dict[str, Any]) -> Repository:
        settings = read_json(adapter.folder / ADAPTER_CONFIG)
        name, revision = settings.get(_BASE), settings.get("revision")
        fix = f"Set {_BASE} in its {ADAPTER_CONFIG} to the folder or hub id of the model that it was trained on."
        if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) < MAX_NAME:
            raise CheckpointError(f"{self.name} holds an adapter to merge, and names no model for it. {fix}")
        try:
            base = Repository(name, None, hub | {"revision": revision if isinstance(revision, str) else None})
            if adapter.is_on_hub and not base.is_on_hub:  # or a stranger could have a private model published
                raise CheckpointError(f"{name} is a folder here, which an adapter from the hub may not name.")
            if not self._opened(base).has(CONFIG) or base.has(ADAPTER_CONFIG):
                raise CheckpointError(f"{name} has no {CONFIG}, or has an adapter of its own.")
        except CheckpointError as error:
            raise CheckpointError(f"{self.name} holds an adapter to merge into another model. {error} {fix}") from error
        logger.info("%s holds an adapter, and its model is %s.", self.name, name)
        return base


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to file names. Download the model again.")
    shards = sorted(set(weight_map.values()))
    for shard in shards:
        if not _is_file_name(shard):
            raise CheckpointError(f"{index} names the shard {shard!r:.80}, which is not a file in its folder. Refused.")
    return shards


def _is_file_name(name: str) -> bool:
    # A Windows path knows both separators and drives, so this holds on every system.
    is_plain = name.isprintable() and 0 < len(name.encode()) < 256 and not set(name) & set("*?[")
    return is_plain and name != ".." and PureWindowsPath(name).name == name
