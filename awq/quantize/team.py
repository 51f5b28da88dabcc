"""The processes that quantize one block together. Alone, each method does nothing or next to nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

PIECE_VALUES = 2**26  # of a weight, solved at once; the solver holds about ten fp32 copies of a piece


@dataclass(frozen=True)
class Team:
    group: "dist.ProcessGroup | None" = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def add_up(self, *tensors: Tensor) -> None:
        """Replace each contiguous tensor with its sum over the processes."""
        if self.group is not None:
            for tensor in tensors:
                self.group.allreduce([tensor]).wait()

    def agree(self, tensor: Tensor) -> Tensor:
        """The first process's tensor. Unlike machines may round the same sum differently."""
        if self.group is not None:
            tensor = tensor.contiguous()
            self.group.broadcast([tensor]).wait()
        return tensor

    def join_rows(self, rows: Tensor) -> Tensor:
        """All processes' `rows` [any, K], one after the other."""
        counts = torch.zeros(self.size, dtype=torch.int64, device=rows.device)
        counts[self.rank] = len(rows)
        self.add_up(counts)
        joined = rows.new_zeros(int(counts.sum()), rows.shape[1])
        joined.split(counts.tolist())[self.rank].copy_(rows)
        self.add_up(joined)
        return joined

    def share_rows(
        self, solve: Callable[[Tensor], Sequence[Tensor]], problem: Tensor, results: Sequence[Tensor]
    ) -> None:
        """Fill `results`, zeros [P, N, *], with `solve(problem)` for `problem` [P, N, K], whose rows are independent.

        Each process solves its own rows, in pieces of a bounded size, and all get all.
        """
        rank, size = self.rank, self.size
        count = min(size * -(-problem.numel() // (size * PIECE_VALUES)), problem.shape[1])
        pieces = zip(*(tensor.tensor_split(count, 1)[rank::size] for tensor in (problem, *results)), strict=True)
        for piece, *targets in pieces:
            for target, found in zip(targets, solve(piece), strict=True):
                target.copy_(found)
        self.add_up(*results)
