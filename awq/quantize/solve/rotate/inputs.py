"""A stage's inputs under W4A8 and W4A4: the sample that its transform is chosen on, and their rounding."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from awq.formats.plain import Transform, apply_factors
from awq.ops.kronecker.reference import round_tokens
from awq.quantize.run.distributed import Workers
from awq.quantize.solve.streams import BlockRunner
from awq.quantize.trace.structure import Stage

SAMPLE_TOKENS = 4096  # from all workers together


class Inputs(NamedTuple):
    tokens: Tensor  # [T, K], drawn at random
    peaks: Tensor  # [K], the largest magnitudes in all the calibration text


class InputSampler:
    """Draws from the original stream, which passes the unchanged block while `hooks` lasts."""

    def __init__(self, runner: BlockRunner, stage: Stage, workers: Workers, hooks: ExitStack) -> None:
        self._runner, self._workers = runner, workers
        self._layer = runner.block.get_submodule(stage.layers[0])
        self._per_batch = -(-SAMPLE_TOKENS // (workers.size * max(1, len(runner.fitted))))
        weight = self._layer.get_parameter("weight")
        self._drawn, self._peaks = [weight.new_empty(0, weight.shape[1])], weight.new_zeros(1, weight.shape[1])
        hooks.enter_context(self._layer.register_forward_pre_hook(self._draw))

    def collect(self) -> Inputs:
        """All workers' draws, the same on each."""
        tokens, self._drawn = torch.cat(self._drawn), []
        return Inputs(self._workers.join_rows(tokens), self._workers.join_rows(self._peaks).amax(0))

    def _draw(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if (number := self._runner.current) in self._runner.fitted:
            tokens = args[0].detach().flatten(0, -2)
            order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(number), device="cpu")
            self._drawn.append(tokens[order[: self._per_batch].to(tokens.device)])
            self._peaks = self._peaks.maximum(tokens.abs().amax(0))


def inverse_factors(transform: Transform) -> tuple[Tensor, Tensor]:
    """The fp32 inverses of the factors as they are stored: in bf16 even a Hadamard matrix isn't quite orthogonal."""
    return transform.left.double().inverse().float(), transform.right.double().inverse().float()


def rounding_hook(transform: Transform, readers: int) -> Callable[[nn.Module, tuple[Any, ...]], tuple[Any, ...]]:
    """A forward pre-hook for a stage's layers, which transforms their input, rounds it and transforms it back.

    So dense weights give what the integer layers will, and the statistics and the refit need not know of the transform.
    """
    inverse = inverse_factors(transform)
    waiting: list[tuple[Tensor, Tensor]] = []  # an input and its rounding, once for each layer yet to read it

    def hook(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x = args[0]
        if not waiting or waiting[-1][0] is not x:
            transformed = apply_factors(x.flatten(0, -2), transform.left, transform.right)
            rounded = round_tokens(transformed, transform.clip, transform.bits).dequantize()
            waiting[:] = [(x, apply_factors(rounded, *inverse).view_as(x))] * readers
        return (waiting.pop()[1], *args[1:])

    return hook
