"""A model's files, in a folder or on the hub. Nothing in them is trusted."""

from collections import Counter
from collections.abc import Sequence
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
    SETTINGS_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    find_settings,
    read_json,
)
from awq.checkpoint.fp8 import is_fp8, widened
from awq.checkpoint.tensors import StoredTensor, list_tensors
from awq.errors import CheckpointError, InputError
from awq.formats import PART_NAMES
from awq.formats.base import FLOATS
from awq.formats.config import QuantConfig
from awq.quant.choices import is_gguf
from awq.support.messages import summary

HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only", "etag_timeout", "max_workers")


class Checkpoint:
    """A model's folder. Opening one reads its settings only; the weights are fetched and read on demand.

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
        self._subfolder = Path(subfolder or "")
        self._weight_names = (weights_file,) if weights_file else WEIGHT_FILES
        root = Path(name).expanduser().absolute()
        self.folder = root / self._subfolder
        self._hub = None if root.is_dir() else hub
        if self._hub is not None:
            if root.exists() and is_gguf(root):
                raise CheckpointError(f"{name} is a GGUF file, which llama.cpp runs. Give a folder with a {CONFIG}.")
            if root.exists():
                raise CheckpointError(f"{name} is a file. Give the folder that holds the model's {CONFIG}.")
            indexes = [weights + INDEX_SUFFIX for weights in self._weight_names]
            code = CODE_FILES if trust_remote_code else ()
            self.fetch(GENERATION_CONFIG, ADAPTER_CONFIG, *SETTINGS_FILES, *TOKENIZER_FILES, *indexes, *code)
        self.has_adapter = (self.folder / ADAPTER_CONFIG).is_file()
        if self.has_adapter and not (self.folder / CONFIG).is_file():
            raise CheckpointError(
                f"{name} holds an adapter without its model. To have it merged in, copy {ADAPTER_CONFIG} and the "
                "adapter's weights into a folder with the model that it was trained on. To run it, use --adapter."
            )
        if not (self.folder / CONFIG).is_file():
            raise CheckpointError(f"{name} has no {CONFIG}. Give a model in the format that transformers saves.")
        self.config = read_json(self.folder / CONFIG)
        self.weight_bytes = 0  # of the files, once `tensors` has listed them
        self._tensors: dict[str, StoredTensor] | None = None

    @property
    def is_quantized(self) -> bool:
        """A release in FP8 doesn't count, since it is read as a dense model."""
        return (settings := find_settings(self.config, self.folder)) is not None and not is_fp8(settings)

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
            self.fetch(weights)
            if (self.folder / weights).is_file():
                return [self.folder / weights]
            if (index := self.folder / (weights + INDEX_SUFFIX)).is_file():
                shards = _shard_names(index)
                self.fetch(*shards)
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
        """The config and the weights of an adapter that lies beside the model's own, if there is one."""
        for weights in ADAPTER_WEIGHTS if self.has_adapter else ():
            self.fetch(weights)
            if (self.folder / weights).is_file():
                return [self.folder / ADAPTER_CONFIG, self.folder / weights]
        if self.has_adapter:
            raise CheckpointError(
                f"{self.name} has {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS[0]}. Add the adapter's weights, or remove "
                "its config."
            )
        return []

    def tensors(self) -> dict[str, StoredTensor]:
        """Every stored tensor, by its name on disk. Only the files' headers are read."""
        if self._tensors is None:
            tensors: dict[str, StoredTensor] = {}
            files = self.weight_files()
            for shard in map(list_tensors, files):
                if repeated := sorted(shard.keys() & tensors.keys()):
                    raise CheckpointError(f"{self.name} holds {repeated[0]} in two shards. Download the model again.")
                tensors.update(shard)
            if is_fp8(settings := find_settings(self.config, self.folder)):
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

    def fetch(self, *files: str, without: Sequence[str] = ()) -> None:
        """Bring those of the files that the hub has into its cache. Offline, the cache serves as far as it goes."""
        if self._hub is None:
            return
        from huggingface_hub import errors, snapshot_download

        missing = f"There is no folder {self.name}"
        # The client warns if nothing matches, so each call also asks for the config.
        files, without = (CONFIG, *files), [pattern for pattern in without if pattern != CONFIG]
        wanted, unwanted = ([(self._subfolder / file).as_posix() for file in each] for each in (files, without))
        try:
            try:
                snapshot = Path(
                    snapshot_download(self.name, allow_patterns=wanted, ignore_patterns=unwanted, **self._hub)
                )
            except errors.LocalEntryNotFoundError:  # offline, with a cache that holds only what another tool reads
                if self._hub.get("force_download"):
                    raise
                snapshot = Path(snapshot_download(self.name, allow_patterns=wanted[:1], **self._hub))
        except errors.HFValidationError as error:
            raise CheckpointError(f"{missing}. Give a model's folder, or a hub id such as owner/name.") from error
        except Exception as error:  # the hub's errors come from one of several HTTP libraries, by version
            revision = f" at the revision {self._hub['revision']}" if self._hub.get("revision") else ""
            raise CheckpointError(
                f"{missing}, and the hub gave no model of that name{revision} ({summary(error)}). "
                "Check the name and the connection; a private or gated model needs `hf auth login`."
            ) from error
        self.folder = snapshot / self._subfolder
        self._hub = {**self._hub, "revision": snapshot.name}  # its commit: a branch may move before the next fetch

    def unfetched(self) -> list[str]:
        """The hub's files that its cache lacks, as far as the cache knows of them."""
        import huggingface_hub

        if self._hub is None or not hasattr(huggingface_hub, "get_cached_repo_tree"):
            return []
        place = {option: self._hub.get(option) for option in ("revision", "cache_dir")}
        try:
            paths = [Path(entry.path) for entry in huggingface_hub.get_cached_repo_tree(self.name, **place)]
        except huggingface_hub.errors.CachedRepoTreeNotFoundError:
            return []
        names = (path.relative_to(self._subfolder) for path in paths if path.is_relative_to(self._subfolder))
        return [name.as_posix() for name in names if not (self.folder / name).exists()]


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
