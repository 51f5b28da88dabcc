"""The tensors in one weights file: listed from its header, and read one by one.

The safetensors library checks and lists a file, but doesn't read it. A handle that stays open keeps every page that it
has read resident, and opening one for each tensor parses the header each time: 40 times slower with 4,000 tensors.
"""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from awq.errors import CheckpointError, is_out_of_memory
from awq.support.messages import summary

SAFE_PICKLES = "2.6"  # the first torch whose `weights_only` holds
_HASHED_BYTES = 2**20  # at a time

# How files begin.
_LFS_POINTER = b"version "
_ARCHIVE = b"PK\x03\x04"
_BARE_PICKLE = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # torch's magic number, from before it wrote archives

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U32": torch.uint32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_READ_TYPES = {**DTYPES, "F8_E8M0": torch.uint8}  # exponents of scales, for which older torches have no type


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes are."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # None: contiguous
    held: Tensor | None = field(default=None, compare=False)  # for a file that can only be read whole

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Tensor:
        """A new contiguous tensor on the CPU."""
        if self.held is not None:
            return self.held.detach().clone(memory_format=torch.contiguous_format)
        data = torch.empty(self._span, dtype=torch.uint8, device="cpu")
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                if file.readinto(data.numpy().data) != len(data):
                    raise OSError("it has become shorter")
        except OSError as error:
            raise _damaged(self.path, error) from error
        return self._shaped(data)

    def mapped(self, files: dict[Path, Tensor]) -> Tensor:
        """A copy-on-write view of the file, which the system can page out. `files` keeps one mapping of each."""
        if self.held is not None or self.start % self.dtype.itemsize:
            return self.read()
        if self.path not in files:
            size = self.path.stat().st_size
            files[self.path] = torch.from_file(str(self.path), shared=False, size=size, dtype=torch.uint8)
        return self._shaped(files[self.path][self.start : self.start + self._span])

    @property
    def _span(self) -> int:
        if self.strides is None or not self.nbytes:
            return self.nbytes
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def _shaped(self, data: Tensor) -> Tensor:
        if not self.nbytes:
            return data.new_empty(self.shape, dtype=self.dtype)
        values = data.view(self.dtype)
        return (
            values.view(self.shape)
            if self.strides is None
            else values.as_strided(self.shape, self.strides).contiguous()
        )


def file_digest(path: Path) -> str:
    """The file's SHA-256, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_HASHED_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    if path.suffix != ".safetensors" and torch.__version__ < SAFE_PICKLES:  # torch's versions compare as versions
        raise CheckpointError(
            f"{path} is a pickle, which can run code when torch {torch.__version__} reads it (CVE-2025-32434). "
            f"Upgrade to torch {SAFE_PICKLES} or later, or use the model's safetensors files."
        )
    try:
        with path.open("rb") as file:
            opening = file.read(len(_LFS_POINTER))
        if opening == _LFS_POINTER:
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        return _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path, opening)
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, CheckpointError) or is_out_of_memory(error):
            raise
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated, damaged or holds more than tensors ({summary(error)}). Download or copy it again."
    )


def _list_safetensors(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, framework="numpy") as file:  # for torch it would map the file, which counts as memory
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        described = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
    tensors, end = {}, path.stat().st_size  # the library has checked that the tensors fill the file, without gaps
    for name, (shape, kind) in reversed(described.items()):
        if kind not in _READ_TYPES:
            raise CheckpointError(f"{path} has {name} in the type {kind}, which awq can't read. Give a 16-bit copy.")
        end -= math.prod(shape) * _READ_TYPES[kind].itemsize
        tensors[name] = StoredTensor(path, end, shape, _READ_TYPES[kind])
    return dict(reversed(tensors.items()))


def _list_pickle(path: Path, opening: bytes) -> dict[str, StoredTensor]:
    if opening == _BARE_PICKLE:  # some releases of torch would read it, but the newest don't count that as safe
        raise CheckpointError(
            f"{path} has the format of torch before 1.6, which can't be read safely. "
            "Use the model's safetensors files or, if you trust this one, load it and save it again with torch.save."
        )
    if not opening.startswith(_ARCHIVE):
        raise ValueError("torch did not write it")
    content: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    for name, tensor in content.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise TypeError(f"{name!r} is not a plain tensor")
    origin = _mapping_origin(path, list(content.values()))
    if origin is None:
        return {name: StoredTensor(path, 0, tuple(t.shape), t.dtype, held=t) for name, t in content.items()}
    return {
        name: StoredTensor(path, max(0, t.data_ptr() - origin), tuple(t.shape), t.dtype, t.stride())
        for name, t in content.items()
    }


def _mapping_origin(path: Path, tensors: list[Tensor]) -> int | None:
    """The address at which torch mapped the file, if the tensors' storages lie exactly on the archive's records."""
    reader: Any = torch._C.PyTorchFileReader(str(path))
    offsets = sorted(reader.get_record_offset(name) for name in reader.get_all_records() if name.startswith("data/"))
    addresses = sorted({tensor.untyped_storage().data_ptr() for tensor in tensors})
    origins = {address - offset for address, offset in zip(addresses, offsets, strict=False)}
    return origins.pop() if len(origins) == 1 and len(addresses) == len(offsets) else None
