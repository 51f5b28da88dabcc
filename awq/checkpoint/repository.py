"""Files that lie in a folder, or on the hub and in its cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from awq.checkpoint.files import ADAPTER_CONFIG, CONFIG
from awq.errors import CheckpointError
from awq.quant.choices import is_gguf
from awq.support.messages import summary

_CONFIGS = (CONFIG, ADAPTER_CONFIG)
NO_GGUF = (
    "which only llama.cpp runs, and which awq doesn't quantize again. Give the model that it was made from, as a "
    f"folder with a {CONFIG} or as a hub id; its card names that as base_model."
)


class Repository:
    """`name` is a folder if there is one, and otherwise a hub id. `hub` has the hub client's options."""

    def __init__(self, name: str | Path, subfolder: str | None, hub: Mapping[str, Any]) -> None:
        root = Path(name).expanduser().absolute()
        self.name, self._subfolder = str(name), Path(subfolder or "")
        self.folder = root / self._subfolder  # on the hub, it is known once something has been fetched
        self._hub = None if root.is_dir() else hub
        if root.is_file() and is_gguf(root):
            raise CheckpointError(f"{name} is a GGUF file, {NO_GGUF}")
        if root.exists() and not root.is_dir():
            raise CheckpointError(f"{name} is a file. Give the folder that holds the model's {CONFIG}.")

    @property
    def is_on_hub(self) -> bool:
        return self._hub is not None

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def fetch(self, *files: str, without: Sequence[str] = ()) -> None:
        """Bring those of the files that the hub has into its cache. Offline, the cache serves as far as it goes."""
        if self._hub is None:
            return
        from huggingface_hub import errors, snapshot_download

        missing = f"There is no folder {self.name}"
        # The client warns if nothing matches, so each call also asks for the configs.
        files, without = (*_CONFIGS, *files), [pattern for pattern in without if pattern not in _CONFIGS]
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
