"""The sums over calibration tokens that a solve needs, and how a stage's are taken."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from awq.models.blocks import StopForward
from awq.models.structure import Stage
from awq.quantize.gram import mirror
from awq.quantize.precision import fast_fp32
from awq.quantize.streams import Runner
from awq.quantize.team import Team

GRAM_PANELS = 8  # only the lower triangle is computed, in this many strips
# Attention rests on a sample's first token, so an error there reaches all the others. It counts as this many.
FIRST_TOKEN_WEIGHT = 64.0
MAX_TOKEN_ENERGY = 16.0  # times the median; see `loudness_weights`


class Sums:
    """Of P problems, for inputs Y [tokens, K] and the amounts D [tokens, M] by which something is off."""

    def __init__(self, problems: int, inputs: int, drifts: int, device: torch.device) -> None:
        self.gram = torch.zeros(problems, inputs, inputs, dtype=torch.float32, device=device)  # Y'Y
        self.drift = self.gram.new_zeros(problems, drifts, inputs)  # D'Y; M is 0 if nothing is to be refitted
        self.tokens = self.gram.new_zeros(problems)

    def add(self, problem: int, inputs: Tensor, drift: Tensor | None, weights: Tensor | None) -> None:
        """Each token counts by its weight [tokens]."""
        if weights is not None:
            roots = weights.sqrt()[:, None]
            inputs, drift = inputs * roots, None if drift is None else drift * roots
        width = inputs.shape[1]
        strip = max(128, -(-width // (GRAM_PANELS * 64)) * 64)
        with fast_fp32(inputs.device):
            for start in range(0, width, strip):
                end = start + strip
                self.gram[problem, start:end, :end].addmm_(inputs[:, start:end].T, inputs[:, :end])
            if drift is not None:
                self.drift[problem].addmm_(drift.T, inputs)

    def finish(self, team: Team) -> "Sums":
        team.add_up(*(tensor for tensor in (self.gram, self.drift, self.tokens) if tensor.numel()))
        mirror(self.gram)
        return self

    def divide_inputs(self, scales: Tensor) -> None:
        """As if the inputs had been divided by `scales` [P, K]."""
        self.gram.div_(scales[:, None]).div_(scales[:, :, None])
        self.drift.div_(scales[:, None])


class Observer:
    """Takes one stage's sums.

    To refit, it keeps what the original stream made of each batch, and later compares the quantized stream with that:
    the residual stream once the layer has added to it, or for any other stage its input. Otherwise it takes its sums
    from the original stream at once.

    Rounded inputs leave an error in proportion to each token. With `rounds_inputs`, a massive token in the residual
    stream therefore counts for less, or the refit would spend all the weights on it.
    """

    def __init__(self, runner: Runner, stage: Stage, refits: bool, rounds_inputs: bool = False) -> None:
        self._runner, self._stage, self._refits, self._rounds_inputs = runner, stage, refits, rounds_inputs
        self._targets: dict[int, Tensor] = {}
        self._sums = None if refits else self._new_sums()
        self._stream: Tensor | None = None

    def watch_original(self, hooks: ExitStack) -> None:
        self._watch(hooks, self._keep_target if self._refits else self._add)

    def divide_inputs(self, scales: Tensor) -> None:
        """The stage's input was divided by `scales` [K] after the original stream had passed."""
        if self._sums is not None:
            self._sums.divide_inputs(scales[None])
        elif self._stage.residual is None:
            for target in self._targets.values():
                target /= scales.to(target.device)

    def collect(self, team: Team) -> Sums:
        if self._sums is None:
            self._sums = self._new_sums()
            with ExitStack() as hooks:
                self._watch(hooks, self._compare)
                for number in self._runner.fitted:
                    with suppress(StopForward):
                        self._runner.run(number, self._runner.batches[number].quantized)
        sums, self._sums = self._sums, None
        return sums.finish(team)

    def _new_sums(self) -> Sums:
        outputs, inputs = self._runner.block.get_parameter(f"{self._stage.layers[0]}.weight").shape
        drifts = (inputs if self._stage.residual is None else outputs) if self._refits else 0
        return Sums(1, inputs, drifts, self._runner.device)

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
        assert self._sums is not None
        shape = self._runner.batches[self._runner.current].original.shape
        weights = token_weights(shape, inputs) if self._stage.residual is None else None
        if self._rounds_inputs and self._stage.residual is not None and drift is not None:
            weights = loudness_weights(result + drift)
        self._sums.add(0, inputs, drift, weights)
        self._sums.tokens += len(inputs)


def loudness_weights(tokens: Tensor) -> Tensor:
    """For `tokens` [T, K], so that none counts as more than MAX_TOKEN_ENERGY typical ones."""
    energy = tokens.square().mean(1)
    limit = MAX_TOKEN_ENERGY * energy.quantile(0.5, interpolation="higher")
    return (limit / energy).where(energy > limit, 1)


def token_weights(shape: torch.Size, rows: Tensor) -> Tensor | None:
    """For `rows` [tokens, *] of a batch [samples, length, ...], if they are its tokens."""
    if len(rows) != shape[0] * shape[1]:
        return None
    weights = rows.new_ones(shape[:2])
    weights[:, 0] = min(FIRST_TOKEN_WEIGHT, max(1, shape[1] / 8))
    return weights.flatten()
