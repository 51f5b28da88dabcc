"""Two streams of activations, through the original model and through the quantized one, and the sums taken on them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from awq.models.blocks import Call, StopForward
from awq.models.structure import Stage

GRAM_PANEL = 256  # rows of the Gram matrix computed at once; only the lower triangle is


@dataclass
class Batch:
    """Calibration samples of one length, as they enter the current block."""

    original: Tensor  # fp32 [samples, length, width]
    quantized: Tensor  # the same, after the blocks that are quantized so far
    calls: list[Call]  # one for each block


@dataclass(frozen=True)
class Statistics:
    """For the quantized stream's inputs Y [tokens, K], and the amounts D [tokens, N] by which the outputs are off."""

    gram: Tensor  # Y'Y [K, K]
    drift: Tensor  # Y'D [K, N]
    tokens: int


class _Watch:
    """Keeps what one stage sees in a forward pass."""

    input: Tensor  # [tokens, K]
    result: Tensor  # the residual stream once the layer has added to it; for any other stage, its input

    def __init__(self, block: nn.Module, stage: Stage, hooks: ExitStack, stop: bool) -> None:
        self._stop = stop
        layer = block.get_submodule(stage.layers[0])
        if stage.residual is None:
            hooks.enter_context(layer.register_forward_pre_hook(self._finish))
        else:
            hooks.enter_context(block.get_submodule(stage.residual).register_forward_pre_hook(self._keep_stream))
            hooks.enter_context(layer.register_forward_hook(self._finish))

    def _keep_stream(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._stream = args[0]

    def _finish(self, module: nn.Module, args: tuple[Any, ...], output: Tensor | None = None) -> None:
        self.input = args[0].flatten(0, -2)
        self.result = self.input if output is None else (self._stream + output).flatten(0, -2)
        if self._stop:
            raise StopForward


def advance_original(block: nn.Module, index: int, stages: Sequence[Stage], batch: Batch) -> list[Tensor]:
    """Move the original stream past a block that is still untouched. Returns each stage's target."""
    with ExitStack() as hooks:
        watches = [_Watch(block, stage, hooks, stop=False) for stage in stages]
        batch.original = _run(block, index, batch, batch.original)
    return [watch.result for watch in watches]


def advance_quantized(block: nn.Module, index: int, batch: Batch) -> None:
    batch.quantized = _run(block, index, batch, batch.quantized)


def collect(
    block: nn.Module, index: int, stage: Stage, weight: Tensor, batches: Sequence[Batch], targets: Sequence[Tensor]
) -> Statistics:
    """Run the quantized stream as far as a stage with the stacked `weight` [N, K], and compare it with the targets."""
    width = weight.shape[1]
    gram = weight.new_zeros(width, width)
    drift = weight.new_zeros(width, targets[0].shape[1])
    for batch, target in zip(batches, targets, strict=True):
        with ExitStack() as hooks, suppress(StopForward):
            watch = _Watch(block, stage, hooks, stop=True)
            _run(block, index, batch, batch.quantized)
        inputs = watch.input
        for start in range(0, width, GRAM_PANEL):
            end = start + GRAM_PANEL
            gram[start:end, :end].addmm_(inputs[:, start:end].T, inputs[:, :end])
        drift.addmm_(inputs.T, target - watch.result)
    gram.tril_().add_(gram.tril(-1).T)
    # Without a residual stream the drift was taken on the inputs, and the layers are linear.
    return Statistics(gram, drift if stage.residual else drift @ weight.T, sum(map(len, targets)))


def _run(block: nn.Module, index: int, batch: Batch, hidden: Tensor) -> Tensor:
    return batch.calls[index].to(hidden.device)(block, hidden.clone())  # some blocks add to their input in place
