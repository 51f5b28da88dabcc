"""What a run keeps on disk so that it can go on after a kill. docs/reference/resume.md gives the format.

Every later release must open it: add fields freely, and raise `VERSION` only with a reader for the old one.
"""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple
from typing import IO, Any

from safetensors import safe_open
from torch import Tensor

from awq.checkpoint.files import read_json
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.tensors import file_digest, list_tensors
from awq.checkpoint.workspace import Workspace
from awq.checkpoint.writer import as_bytes, write_file
from awq.errors import CheckpointError, InputError
from awq.quantize.calibration import Samples, pack_samples, unpack_samples
from awq.quantize.job import BlockRecord
from awq.quantize.outline import Outline
from awq.quantize.solve.streams import Streams
from awq.support.messages import summary

VERSION = 1
JOB, OUTLINE = "job.json", "outline"
RECORD_KEYS = ("errors", "left_whole", "thin_experts", "unscaled", "past_float16")  # of BlockRecord's fields, on disk
HASHING_THREADS = 8


def source_digest(source: Checkpoint) -> str:
    """A digest of the contents, so that a model may be moved or copied to other machines."""
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        files = list(pool.map(file_digest, [*source.weight_files(), *source.adapter_files()]))
    return hashlib.sha256(json.dumps([source.config, files], sort_keys=True).encode()).hexdigest()


class Journal:
    """The state of one run, in an output that the caller has claimed. Each file appears whole or not at all."""

    def __init__(self, output: Workspace) -> None:
        self._output, self._folder = output, output.state

    def job(self) -> dict[str, Any] | None:
        """What `begin` was told, if there is a run to go on with."""
        if not (path := self._folder / JOB).exists():
            return None
        with self._explaining_damage():
            job = read_json(path)
            if job["version"] > VERSION:
                raise InputError(f"A newer awq began {self._output.name}. Upgrade awq, or {self.start_again()}.")
            return {key: dict(job[key]) for key in ("settings", "machine")}

    def start_again(self) -> str:
        return f"start again: delete {self._output.workspace} or add --overwrite"

    def begin(self, settings: Mapping[str, Any], machine: Mapping[str, Any], samples: Samples) -> None:
        self._output.discard_state()
        with self._output.explaining_failure():
            self._folder.mkdir()
        self._write("samples", *pack_samples(samples))
        with self._writing(JOB) as file:
            file.write(json.dumps({"version": VERSION, "settings": settings, "machine": machine}, indent=2).encode())

    def samples(self) -> Samples:
        return unpack_samples(*self._read("samples"))

    def keep_outline(self, outline: Outline) -> None:
        self._write(OUTLINE, outline.ends, {"choices": outline.choices})

    def outline(self) -> Outline | None:
        if not (self._folder / f"{OUTLINE}.safetensors").exists():
            return None
        ends, facts = self._read(OUTLINE)
        return Outline(facts["choices"], ends)

    def finished(self) -> int:
        """The number of blocks that are finished."""
        matches = (re.fullmatch(r"streams-(\d+)\.safetensors", path.name) for path in self._folder.glob("*"))
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    def commit(
        self, index: int, tensors: Mapping[str, Tensor], record: BlockRecord, streams: Sequence[Streams]
    ) -> None:
        """A block is finished once the streams that leave it are stored."""
        self._write(f"block-{index:05}", tensors, dict(zip(RECORD_KEYS, astuple(record), strict=True)))
        named = {name: stream for n, pair in enumerate(streams) for name, stream in pair.named(f"{n}.").items()}
        self._write(f"streams-{index:05}", named, {})
        for earlier in self._folder.glob("streams-*"):
            if earlier.stem != f"streams-{index:05}":
                earlier.unlink()

    def streams(self) -> list[Streams]:
        tensors, _ = self._read(f"streams-{self.finished() - 1:05}")
        return [Streams.from_named(tensors, f"{n}.") for n in range(sum(key.endswith("original") for key in tensors))]

    def block(self, index: int) -> dict[str, Tensor]:
        return self._read(f"block-{index:05}")[0]

    def record(self, index: int) -> BlockRecord:
        _, facts = self._read(f"block-{index:05}")
        return BlockRecord(*(facts[key] for key in RECORD_KEYS))

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._folder.glob("*"))

    def _write(self, name: str, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
        text = json.dumps(facts)
        with self._writing(f"{name}.safetensors") as file:
            write_file(file, tensors, {"facts": text, "crc32": _checksum(text, tensors)})

    def _read(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        path = self._folder / f"{name}.safetensors"
        with self._explaining_damage():
            tensors = {key: stored.read() for key, stored in list_tensors(path).items()}
            with safe_open(path, framework="numpy") as file:
                metadata = file.metadata()
            if metadata["crc32"] != _checksum(metadata["facts"], tensors):
                raise ValueError(f"{path.name} has changed")
            return tensors, json.loads(metadata["facts"])

    @contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        unfinished = self._folder / "unfinished"
        with self._output.explaining_failure():
            with unfinished.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._folder / name)

    @contextmanager
    def _explaining_damage(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (CheckpointError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The unfinished run in {self._output.workspace} is damaged ({summary(error.__cause__ or error)}). "
                "Delete that folder to start again."
            ) from error


def _checksum(facts: str, tensors: Mapping[str, Tensor]) -> str:
    value = zlib.crc32(facts.encode())
    for name in sorted(tensors):
        value = zlib.crc32(as_bytes(tensors[name]), zlib.crc32(name.encode(), value))
    return f"{value:08x}"
