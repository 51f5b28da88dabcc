"""Writing safetensors files one tensor at a time. The safetensors library takes a file's tensors only all at once."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import torch
from torch import Tensor

from awq.checkpoint.files import INDEX_SUFFIX, SAFETENSORS
from awq.checkpoint.tensors import DTYPES
from awq.errors import InputError
from awq.support.sizes import parse_size

SHARD_BYTES = 5 * 10**9
COPY_BYTES = 2**22
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_size: int | str = SHARD_BYTES) -> int:
    """Write a model's weights, in shards with an index if they are many. Returns the files' size in bytes."""
    if not (limit := parse_size(shard_size, "shard_size")):
        raise InputError("shard_size must be more than 0 bytes.")
    shards: list[list[str]] = []
    total = 0
    remaining = iter(tensors)
    following = next(remaining, None)
    while following is not None:
        held: dict[str, Tensor] = {}  # on the meta device
        offsets: dict[str, int] = {}
        with TemporaryFile(dir=folder) as spool:  # the header comes first, and is known last
            while following is not None and (not held or spool.tell() + following[1].nbytes <= limit):
                name, tensor = following
                held[name], offsets[name] = torch.empty_like(tensor, device="meta"), spool.tell()
                spool.write(as_bytes(tensor))
                del tensor, following
                following = next(remaining, None)
            total += spool.tell()
            with (folder / f"shard-{len(shards)}").open("wb") as file:
                for name in _write_header(file, held, {}):
                    _copy(spool, offsets[name], held[name].nbytes, file)
        shards.append(list(held))

    count = len(shards)
    names = [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)] if count > 1 else [SAFETENSORS]
    for number, name in enumerate(names):
        (folder / f"shard-{number}").rename(folder / name)
    if count > 1:
        weight_map = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        write_json(folder / (SAFETENSORS + INDEX_SUFFIX), {"metadata": {"total_size": total}, "weight_map": weight_map})
    return sum((folder / name).stat().st_size for name in names)


def write_file(file: IO[bytes], tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    for name in _write_header(file, tensors, metadata):
        file.write(as_bytes(tensors[name]))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def as_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().flatten()
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data  # one element may have any stride


def _write_header(file: IO[bytes], tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[str]:
    """Write a file's header, and return the order of its tensors: wide types first, so that each is aligned."""
    order = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for name in order:
        tensor = tensors[name]
        span = [start, start := start + tensor.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    return order


def _copy(source: IO[bytes], start: int, size: int, destination: IO[bytes]) -> None:
    source.seek(start)
    for done in range(0, size, COPY_BYTES):
        destination.write(source.read(min(COPY_BYTES, size - done)))
