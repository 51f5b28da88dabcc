"""Taking a stage's statistics while the calibration batches pass through a block."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from awq.quantize.run.distributed import Workers
from awq.quantize.solve.hessian import Statistics
from awq.quantize.solve.streams import BlockRunner
from awq.quantize.trace.chain import StopForward
from awq.quantize.trace.structure import Stage

# Attention rests on a sample's first token, so an error there reaches all the others. It counts as this many.
FIRST_TOKEN_WEIGHT = 64.0
MAX_TOKEN_ENERGY = 16.0  # times the median; see `outlier_weights`


class Observer:
    """Takes one stage's statistics. The original stream must pass the block while `hooks` lasts.

    To refit, it keeps what the original stream made of each batch, and later compares the quantized stream with that:
    the residual stream once the layer has added to it, or for any other stage its input. Otherwise it takes its
    statistics from the original stream at once.

    Rounded inputs leave an error in proportion to each token. With `rounds_inputs`, a massive token in the residual
    stream therefore counts for less, or the refit would spend all the weights on it.
    """

    def __init__(self, runner: BlockRunner, stage: Stage, hooks: ExitStack, refits: bool, rounds_inputs: bool) -> None:
        self._runner, self._stage, self._refits, self._rounds_inputs = runner, stage, refits, rounds_inputs
        self._targets: dict[int, Tensor] = {}
        self._statistics = None if refits else self._new_statistics()
        self._stream: Tensor | None = None
        self._watch(hooks, self._keep_target if refits else self._add)

    def divide_inputs(self, scales: Tensor) -> None:
        """The stage's input was divided by `scales` [K] after the original stream had passed."""
        if self._statistics is not None:
            self._statistics.divide_inputs(scales[None])
        elif self._stage.residual is None:
            for target in self._targets.values():
                target /= scales.to(target.device)

    def collect(self, workers: Workers) -> Statistics:
        if self._statistics is None:
            self._statistics = self._new_statistics()
            with ExitStack() as hooks:
                self._watch(hooks, self._compare)
                for number in self._runner.fitted:
                    with suppress(StopForward):
                        self._runner.run(number, self._runner.batches[number].quantized)
        statistics, self._statistics = self._statistics, None
        return statistics.total(workers)

    def _new_statistics(self) -> Statistics:
        outputs, inputs = self._runner.block.get_parameter(f"{self._stage.layers[0]}.weight").shape
        drifts = (inputs if self._stage.residual is None else outputs) if self._refits else 0
        return Statistics(1, inputs, drifts, self._runner.device)

    def _watch(self, hooks: ExitStack, visit: Callable[[Tensor, Tensor], None]) -> None:
        def keep_stream(module: nn.Module, args: tuple[Any, ...]) -> None:
            self._stream = args[0].detach().flatten(0, -2).clone()

        def finish(module: nn.Module, args: tuple[Any, ...], output: Tensor | None = None) -> None:
            inputs, stream, self._stream = args[0].detach().flatten(0, -2), self._stream, None
            if self._runner.current in self._runner.fitted:
                visit(
                    inputs, inputs if stream is None or output is None else stream.add_(output.detach().view_as(stream))
                )

        block = self._runner.block
        layer = block.get_submodule(self._stage.layers[0])
        if self._stage.residual is None or not self._refits:
            hooks.enter_context(layer.register_forward_pre_hook(finish))
        else:
            reader = block.get_submodule(self._stage.residual)  # which may be a layer that rounds its input
            hooks.enter_context(reader.register_forward_pre_hook(keep_stream, prepend=True))
            hooks.enter_context(layer.register_forward_hook(finish))

    def _keep_target(self, inputs: Tensor, result: Tensor) -> None:
        self._targets[self._runner.current] = self._runner.keep(result)

    def _compare(self, inputs: Tensor, result: Tensor) -> None:
        self._add(inputs, result, self._runner.fetch(self._targets.pop(self._runner.current)) - result)
        raise StopForward

    def _add(self, inputs: Tensor, result: Tensor, drift: Tensor | None = None) -> None:
        assert self._statistics is not None
        shape = self._runner.batches[self._runner.current].original.shape
        weights = token_weights(shape, inputs) if self._stage.residual is None else None
        if self._rounds_inputs and self._stage.residual is not None and drift is not None:
            weights = outlier_weights(result + drift)
        self._statistics.add(0, inputs, drift, weights)
        self._statistics.tokens += len(inputs)


def outlier_weights(tokens: Tensor) -> Tensor:
    """A weight for each of `tokens` [T, K], so that none counts as more than MAX_TOKEN_ENERGY typical ones."""
    energy = tokens.square().mean(1)
    limit = MAX_TOKEN_ENERGY * energy.quantile(0.5, interpolation="higher")
    return (limit / energy).where(energy > limit, 1)


def token_weights(shape: torch.Size, rows: Tensor) -> Tensor | None:
    """A weight for each of `rows` [tokens, *], if they are the tokens of a batch [samples, length, ...]."""
    if len(rows) != shape[0] * shape[1]:
        return None
    weights = rows.new_ones(shape[:2])
    weights[:, 0] = min(FIRST_TOKEN_WEIGHT, max(1, shape[1] / 8))
    return weights.flatten()
