"""What an op gives the harness: workloads, each with its providers and its inputs at any token count."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Call = Callable[[Tensor], Tensor]

# Sets an implementation up, and returns one call for each copy of its operands. If it raises, the provider's
# rows say why.
Provider = Callable[[], list[Call]]

# "device": the kernels alone. "host": issuing a call, without waiting for it. "wall": issuing it and waiting.
Clock = Literal["device", "host", "wall"]

OURS = "awq"
SLACK = 2  # on the kernels' own tolerance: peers round in other places


class Unavailable(Exception):
    """A provider isn't installed, or doesn't do this case."""


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    shapes: tuple[tuple[int, int], ...]  # (inputs, outputs)
    group_size: int  # -1 for per channel
    bits: int = 4


@dataclass(frozen=True)
class Point:
    x: Tensor
    expected: Tensor  # from the fp32 reference
    flops: int
    bytes_moved: int  # the least that our kernel could move
    providers: Mapping[str, Provider]
    comparable: Call = lambda result: result  # brings a provider's result to the layout of `expected`
    expected_of_peers: Tensor | None = None  # where they compute something else


@dataclass(frozen=True)
class Workload:
    label: str
    point: Callable[[int], Point]  # by token count
    tolerance: float


@dataclass(frozen=True)
class Op:
    purpose: str
    clock: Clock
    workloads: Callable[[Settings], Iterator[Workload]]
    tokens: Mapping[str, tuple[int, ...]]  # the default, by device type


def random_tokens(tokens: int, features: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(tokens)
    return torch.randn(tokens, features, generator=generator, device=device).to(dtype)
