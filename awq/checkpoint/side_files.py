"""All that a model's folder holds beside its config and weights. It goes into any checkpoint that is made from it."""

import codecs
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from glob import escape
from pathlib import Path

from awq.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CARD,
    CONFIG,
    GENERATION_CONFIG,
    MODEL_FILES,
    OWN_TOKENIZER_FILES,
    TOKENIZER_FILES,
    matches,
    read_json,
)
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.repository import Repository
from awq.checkpoint.tensors import list_tensors
from awq.errors import CheckpointError
from awq.support.messages import get_logger, listing

logger = get_logger(__name__)

MAX_FILES = 10_000
ADAPTER_CARD = "README.adapter.md"  # of one that lies apart, since the base model's has the licence
HIDDEN = (".*", "*/.*", "__pycache__/*", "*/__pycache__/*", "*.partial/*")  # they belong to git and other tools
# The source's weights once more, for other programs. Beside new weights, they would be another model.
OTHER_COPIES = (
    *("model.*.safetensors", "model.safetensors[.-]*", "pytorch_model[.-]*", "consolidated*"),
    *("tf_model*", "flax_model*", "rust_model.ot", "openvino_model*", "model*.onnx*", "decoder*.onnx*"),
    *("*.gguf", "*.tflite", "onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"),
)
TRAINING_STATE = (
    *("checkpoint-*/*", "global_step*/*", "runs/*", "wandb/*", "*.tfevents.*"),
    *("optimizer.*", "scheduler.pt", "scaler.pt", "rng_state*.pth", "training_args.bin"),
)
# What changes a model's answers, so that a cache without it can't stand in for the hub.
NEEDED = (
    GENERATION_CONFIG,
    ADAPTER_CONFIG,
    "*chat_template*",
    "*processor_config.json",
    "modules.json",
    "*.safetensors",
)


class SideFiles:
    """Making one fetches and checks them, so that a refusal comes before the long work.

    `private` are the run's own files and folders, which may lie in the source's.
    """

    def __init__(self, source: Checkpoint, private: Iterable[Path] = ()) -> None:
        self._name = source.name
        if not source.files.has(CONFIG):
            raise CheckpointError(f"{source.name} is gone, and its other files belong in the checkpoint. Put it back.")
        weights = {escape(tensor.path.name) for tensor in source.tensors().values()}
        merged = () if source.is_quantized else (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
        replaced = (*MODEL_FILES, *weights, *merged, *HIDDEN)
        hidden = {Path(os.path.realpath(path)) for path in private}
        self.paths: dict[str, Path] = {}  # by their names in a checkpoint
        left_out: list[str] = []
        for files in source.repositories:
            files.fetch(f"*/{CONFIG}", without=(*HIDDEN, *OTHER_COPIES, *TRAINING_STATE))
            left = (*OTHER_COPIES, *TRAINING_STATE, *_nested_models(files.folder, source.config.get("model_type")))
            files.fetch("*", without=(*replaced, *left))
            _check_cache(files, (*replaced, *left))
            if files is source.tokenizer_files:  # which replace all of the base model's
                self.paths = {name: path for name, path in self.paths.items() if not matches(name, OWN_TOKENIZER_FILES)}
            for name in _walk(files, files.folder, replaced, left, hidden, left_out):
                if len(self.paths) == MAX_FILES:
                    raise CheckpointError(
                        f"{files.name} holds more than {MAX_FILES:,} files, such as {name}, and all would be copied "
                        "into the checkpoint. Give a folder that holds the model alone."
                    )
                self.paths[ADAPTER_CARD if name == CARD and files is not source.files else name] = files.folder / name
        self.size = sum(path.stat().st_size for path in self.paths.values())
        if left_out:
            logger.info("Leaving out other copies of the weights and training state: %s.", listing(left_out))

    def copy(self, destination: Path) -> None:
        for name, path in self.paths.items():
            if not path.is_file():
                raise CheckpointError(f"{self._name} has lost {name}, which belongs in the checkpoint. Put it back.")
            copy_file(path, name, destination)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes in further weights files, such as mtp.safetensors, which vLLM loads with the model's own."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, path in self.paths.items():
            if name.endswith(".safetensors") and "/" not in name and name not in ADAPTER_WEIGHTS:
                with suppress(CheckpointError):  # it is copied all the same
                    shapes |= {key: each.shape for key, each in list_tensors(path).items()}
        return shapes


def copy_file(path: Path, name: str, destination: Path) -> None:
    """Copy a file into a folder, under that name. Settings lose their BOM, which transformers can't read."""
    (destination / name).parent.mkdir(parents=True, exist_ok=True)
    with path.open("rb") as original, (destination / name).open("wb") as copy:
        start = original.read(len(codecs.BOM_UTF8))
        copy.write(start.removeprefix(codecs.BOM_UTF8) if matches(name, ("*.json", *TOKENIZER_FILES)) else start)
        shutil.copyfileobj(original, copy)


def _walk(
    files: Repository,
    folder: Path,
    replaced: Sequence[str],
    left: Sequence[str],
    private: set[Path],
    left_out: list[str],
) -> Iterator[str]:
    """The names of the files to copy from one of a repository's folders. Those that match `left` go to `left_out`."""
    for path in sorted(folder.iterdir()):
        name, is_folder = path.relative_to(files.folder).as_posix(), path.is_dir()
        probe = f"{name}/" if is_folder else name
        if matches(probe, replaced) or Path(os.path.realpath(path)) in private:
            continue
        if matches(probe, left):
            left_out.append(probe)
        elif is_folder and not path.is_symlink():
            yield from _walk(files, path, replaced, left, private, left_out)
        elif not path.is_file() or not _stays_inside(path, files.folder):
            raise CheckpointError(
                f"{name} of {files.name} is neither a plain file nor a link to one in its folder, so awq "
                "won't copy it into a checkpoint. Put a copy in its place, or remove it."
            )
        else:
            yield name


def _check_cache(files: Repository, unwanted: Sequence[str]) -> None:
    absent = [name for name in files.unfetched() if not matches(name, unwanted)]
    if needed := [name for name in absent if matches(name, NEEDED)]:
        raise CheckpointError(
            f"The hub can't be reached, and its cache lacks {listing(needed)} of {files.name}, which the "
            "checkpoint needs. Run this once with a connection."
        )
    if absent:
        logger.warning("The hub can't be reached, so the checkpoint will lack %s.", listing(absent))


def _nested_models(folder: Path, model_type: object) -> Iterator[str]:
    """Folders with another model of that type, such as an earlier output."""
    for path in (*folder.glob(f"*/{CONFIG}"), *folder.glob(f"*/*/{CONFIG}")):
        with suppress(CheckpointError):
            if read_json(path).get("model_type") == model_type:
                yield f"{escape(path.parent.relative_to(folder).as_posix())}/*"


def _stays_inside(path: Path, folder: Path) -> bool:
    """A link could have a private file published. In a folder of links, they may lead to where its config lies."""
    target = path.resolve()
    is_cached = "blobs" in (target.parent.name, target.parent.parent.name) and len(target.name) in (40, 64)  # a hash
    roots = (root for root in (folder.resolve(), (folder / CONFIG).resolve().parent) if target.is_relative_to(root))
    return is_cached or any(not matches(target.relative_to(root).as_posix(), HIDDEN) for root in roots)
