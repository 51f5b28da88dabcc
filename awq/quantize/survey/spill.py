"""Tensors that wait on disk, so that memory doesn't grow with a model's depth."""

from collections.abc import Hashable, Mapping
from typing import IO

from safetensors.torch import load, save
from torch import Tensor


class Spill:
    """Sets of named tensors in one temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._end = 0

    def put(self, key: Hashable, tensors: Mapping[str, Tensor]) -> None:
        self._file.seek(self._end)
        size = self._file.write(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))
        self._places[key], self._end = (self._end, size), self._end + size

    def get(self, key: Hashable) -> dict[str, Tensor]:
        """The tensors, on the CPU."""
        start, size = self._places[key]
        self._file.seek(start)
        return load(self._file.read(size))
