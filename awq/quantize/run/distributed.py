"""The processes of one run: one alone, or all those that torchrun started.

They need no common file system: the first reads the text and writes the output. What is not a tensor travels as JSON,
since the object collectives of torch.distributed would unpickle whatever reaches an unauthenticated port.
"""

import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor

from awq.errors import AWQError, is_out_of_memory
from awq.hf.devices import DeviceLike, resolve_device
from awq.support.messages import summary

PATIENCE = timedelta(days=7)  # for one that downloads or writes text; gloo notices a dead one at once
SETTLING = 0.25  # seconds
GPU_PATIENCE = timedelta(hours=1)  # for the others' share of one block
PIECE_VALUES = 2**26  # of a weight, solved at once; the solver holds about ten fp32 copies of a piece


@dataclass(frozen=True)
class Workers:
    """This process among the others. Each method that exchanges something must be called by all of them."""

    device: torch.device
    group: "dist.ProcessGroup | None" = None  # for tensors on `device`; None when alone

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def add_up(self, *tensors: Tensor) -> None:
        """Replace each contiguous tensor with its sum over the workers."""
        if self.group is not None:
            for tensor in filter(Tensor.numel, tensors):
                self.group.allreduce([tensor]).wait()

    def agree(self, tensor: Tensor) -> Tensor:
        """The first worker's tensor. Unlike machines may round the same sum differently."""
        if self.group is not None:
            tensor = tensor.contiguous()
            self.group.broadcast([tensor]).wait()
        return tensor

    def join_rows(self, rows: Tensor) -> Tensor:
        """All workers' `rows` [any, K], one after the other."""
        return rows if self.group is None else torch.cat(_all_gather(self.group, rows))

    def share_rows(
        self, solve: Callable[[Tensor], Sequence[Tensor]], problem: Tensor, results: Sequence[Tensor]
    ) -> None:
        """Fill `results`, zeros [P, N, *], with `solve(problem)` for `problem` [P, N, K], whose rows are independent.

        Each worker solves its own rows, in pieces of a bounded size, and all get all.
        """
        rank, size = self.rank, self.size
        count = min(size * -(-problem.numel() // (size * PIECE_VALUES)), problem.shape[1])
        pieces = zip(*(tensor.tensor_split(count, 1)[rank::size] for tensor in (problem, *results)), strict=True)
        for piece, *targets in pieces:
            for target, found in zip(targets, solve(piece), strict=True):
                target.copy_(found)
        self.add_up(*results)

    def gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, which JSON must be able to hold."""
        if self.group is None:
            return [value]
        texts = _all_gather(dist.group.WORLD, _as_tensor(json.dumps(value).encode()))
        return [json.loads(text.numpy().tobytes()) for text in texts]

    def move(self, tensors: Mapping[str, Tensor] | None, source: int, destination: int) -> Mapping[str, Tensor] | None:
        """The source's tensors, for the destination; None for the others. If they travel, they arrive on the CPU."""
        if self.rank == source == destination:
            return tensors
        if self.rank == source:
            assert tensors is not None
            copies = {
                name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
            }
            dist.send(torch.tensor([len(data := _as_tensor(save(copies)))]), destination)
            dist.send(data, destination)
        elif self.rank == destination:
            dist.recv(size := torch.tensor([0]), source)
            dist.recv(data := torch.empty(int(size), dtype=torch.uint8), source)
            return {name: tensor.clone() for name, tensor in load(data.numpy().tobytes()).items()}
        return None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Enclose work without any exchange. If one worker is refused in it, all stop with its message."""
        try:
            yield
        except AWQError as error:
            self.gather(str(error))
            raise
        for rank, message in enumerate(self.gather(None)):
            if message is not None:
                raise AWQError(f"Worker {rank} stopped: {message}")


@contextmanager
def join(device: DeviceLike) -> Iterator[Workers]:
    """Meet the other workers, if torchrun's variables say that there are some. Each takes its machine's next GPU."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        yield Workers(resolve_device(device))
        return
    if device in (None, "auto", "cuda") and torch.cuda.is_available():
        device = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    resolved = resolve_device(device)
    if resolved.type == "cuda":
        torch.cuda.set_device(resolved)
    dist.init_process_group("gloo", timeout=PATIENCE)
    try:
        yield Workers(resolved, _device_group(Workers(resolved, dist.group.WORLD)))
    except RuntimeError as error:
        if isinstance(error, AWQError) or is_out_of_memory(error) or not _is_lost_connection(error):
            raise
        raise AWQError(f"Lost another worker ({summary(error)}). Run the same command again to go on.") from error
    finally:
        dist.destroy_process_group()
        # In torch 2.4, freeing a group holds the GIL while it waits for gloo's threads, which need the GIL to free the
        # tensors of the last exchange. No call waits for that, so they get a moment first.
        time.sleep(SETTLING)


def _device_group(workers: Workers) -> Any:
    """NCCL where each worker has a GPU to itself, and gloo otherwise."""
    device = workers.device
    place = [socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), device.index, device.type]
    places = [tuple(each) for each in workers.gather(place)]
    if len({kind for *_, kind in places}) > 1:
        raise AWQError("Some workers have a GPU and some don't. Give all the same --device.")
    if device.type == "cuda" and dist.is_nccl_available() and len(set(places)) == len(places):
        return dist.new_group(backend="nccl", timeout=GPU_PATIENCE)
    return dist.group.WORLD


def _is_lost_connection(error: RuntimeError) -> bool:
    """gloo raises plain RuntimeErrors, which name its source files."""
    return isinstance(error, dist.DistError) or "gloo" in str(error)


def _all_gather(group: Any, rows: Tensor) -> list[Tensor]:
    """Every worker's `rows`. The collective takes tensors of one shape, so they travel padded."""

    def exchange(tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(group.size())]
        group.allgather([parts], [tensor]).wait()
        return parts

    counts = torch.cat(exchange(torch.tensor([len(rows)], device=rows.device))).tolist()
    padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
    return [part[:count] for part, count in zip(exchange(padded), counts, strict=True)]


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
