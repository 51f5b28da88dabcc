"""A GGUF file's weights in the transformers model that it was made from. Nothing in the file is trusted."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from awq.errors import CheckpointError
from awq.gguf.families import family_of
from awq.gguf.slots import EMBEDDING, HEAD, Slot, find_slots
from awq.gguf.writer import library
from awq.hf.tree import is_within, set_parameter
from awq.hf.weights import copy_module
from awq.support.messages import listing, summary

MAX_HEADER_VALUES = 2**22  # a vocabulary of 262,144 tokens has about 2**20
MAX_PADDING = 1024  # rows of an embedding that no token has, which a converter may have cut off
SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def dequantized(data: np.ndarray, kind: str) -> Tensor:
    """In fp32, from a file's rows of one type."""
    gguf = library()
    return torch.from_numpy(np.require(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]), np.float32, "W"))


class GgufWeights:
    """Checks the file against `model`, which may be a skeleton. `load_original` is a `Source`'s `load` for that."""

    def __init__(self, path: str | Path, model: PreTrainedModel, load_original: Callable[..., Any]) -> None:
        self._name, self._load_original = str(path), load_original
        files = gguf_files(path)
        self.weight_bytes = sum(file.stat().st_size for file in files)
        self._tensors = {tensor.name: tensor for file in files for tensor in _listed(file)}
        self._slots = find_slots(model, replace(family_of(model.config), ties=None))
        self._untied: str | None = None
        if f"{HEAD}.weight" in self._tensors and not any(slot.role == HEAD for slot in self._slots):
            head = model.get_output_embeddings()
            self._untied = next(f"{name}.weight" for name, module in model.named_modules() if module is head)
            self._slots.append(replace(self._slots[0], name=f"{HEAD}.weight", role=HEAD, keys=(self._untied,)))
        self._check()

    def load(
        self, name: str, device: torch.device, dtype: torch.dtype | None = None, without: Collection[str] = ()
    ) -> Any:
        """A copy of a module, or of the model for "". The modules in `without` stay on the meta device."""
        module, prefix = copy_module(self._load_original(name, device, dtype, without)), f"{name}." if name else ""
        if self._untied and not name:
            set_parameter(module, self._untied, module.get_parameter(self._untied).clone())

        def parameter(key: str) -> Tensor:
            return module.get_parameter(key.removeprefix(prefix))

        for slot in self._slots:
            if slot.keys[0].startswith(prefix) and not any(is_within(slot.keys[0], part) for part in without):
                values = self._read(slot)
                if values.numel() < torch.Size(slot.shape).numel():
                    values = torch.cat([values, parameter(slot.keys[0])[len(values) :].to(values)])
                slot.restore(values, parameter)
        return module

    def _read(self, slot: Slot) -> Tensor:
        stored = self._tensors[slot.name]
        try:
            values = dequantized(stored.data, stored.tensor_type.name)
        except NotImplementedError as error:
            problem = f"has {slot.name} as {stored.tensor_type.name}, which the package gguf can't read. Upgrade it."
            raise CheckpointError(f"{self._name} {problem}") from error
        if not values.isfinite().all():
            raise CheckpointError(f"{self._name} has NaN or infinite weights in {slot.name}. Get a new copy.")
        return values

    def _check(self) -> None:
        wanted, problems = {slot.name: slot for slot in self._slots}, []
        if missing := [name for name in wanted if name not in self._tensors]:
            problems.append(f"lacks {listing(missing)}")
        if unused := [name for name in self._tensors if name not in wanted and not name.startswith("rope_")]:
            problems.append(f"holds {listing(unused)}")
        for name, slot in wanted.items() if not problems else ():
            shape = [size for size in reversed(self._tensors[name].shape.tolist()) if size != 1]
            is_cut = (
                slot.role in (EMBEDDING, HEAD)
                and shape[1:] == [slot.shape[1]]
                and 0 < slot.shape[0] - shape[0] <= MAX_PADDING
            )
            if shape != [size for size in slot.shape if size != 1] and not is_cut:
                problems.append(f"has {name} in the shape {shape}, not {list(slot.shape)}")
        if problems:
            raise CheckpointError(
                f"{self._name} doesn't match the reference: it {problems[0]}. Give the model that it was made from."
            )


def gguf_files(path: str | Path) -> list[Path]:
    """The file, or all the parts of one that is split."""
    path = Path(path).expanduser()
    files = [path]
    if split := SPLIT.fullmatch(path.name):
        files = [path.with_name(f"{split[1]}-{n + 1:05}-of-{split[2]}{split[3]}") for n in range(max(1, int(split[2])))]
    if missing := next((file for file in files if not file.is_file()), None):
        raise CheckpointError(f"There is no file {missing}. Download it, and give its path.")
    return files


def _listed(path: Path) -> list[Any]:
    class Bounded(library().GGUFReader):  # type: ignore[misc]
        """The library's reader trusts each count in a header, and would read nothing for ever past a file's end."""

        data: np.ndarray
        values = 0

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            self.values += 1
            if self.values > MAX_HEADER_VALUES:
                raise ValueError(f"its header has more than {MAX_HEADER_VALUES:,} values")
            if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise ValueError("it ends early")
            self.data = np.asarray(self.data)  # slices of a memmap are several times slower to make
            return super()._get(offset, dtype, count, override_order)

    try:
        reader = Bounded(path)
        if reader.byte_order != "I":
            raise ValueError("its byte order isn't this machine's")
    except (OSError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"Can't read {path} as GGUF: {summary(error)}. Download it again.") from error
    return reader.tensors
