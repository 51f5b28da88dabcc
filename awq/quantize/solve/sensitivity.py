"""Which outputs of each layer matter, from gradients through the original block.

Noise is sent back from the block's output. The square of what reaches a layer's output then estimates how much an error
there changes the block's output.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from awq.hf.tree import weight_of
from awq.quantize.run.distributed import Workers
from awq.quantize.solve.hessian import Statistics, energies
from awq.quantize.solve.observer import token_weights
from awq.quantize.solve.precision import fast_fp32
from awq.quantize.solve.streams import BlockRunner
from awq.quantize.trace.structure import Stage

METRIC_DAMPING = 0.1  # of each output's own weight
TOKENS_PER_CHANNEL = 8  # of the block's width; so many are sent back
MAX_METRIC_OUTPUTS = 3  # for each input; that takes in a fused projection of queries, keys and values
FLOOR = 1e-3  # of the mean
TINY = 1e-30


@contextmanager
def repeatable_gradients(device: torch.device) -> Iterator[None]:
    """A GPU's fused attention adds its gradients in an order that differs from run to run."""
    with torch.enable_grad(), fast_fp32(device), ExitStack() as settings:
        if device.type == "cuda":
            settings.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def output_weights(output: Tensor) -> Tensor:
    """How much an error counts in each token [samples, length, ..., 1] of a block's output. What reads it is a norm."""
    energy = output.square().mean(-1, keepdim=True)
    weights = 1 / (energy + energy.mean() * 1e-6 + TINY)
    first = token_weights(output.shape, weights.flatten(0, -2))
    return weights if first is None else weights * first.view_as(weights)


class Sensitivity:
    """Every layer gets an importance for each output. The first stage's also get a metric, of how errors combine.

    That pays for queries and keys, which matter only in the few directions where the other is large.
    """

    def __init__(self, runner: BlockRunner, stages: Sequence[Stage]) -> None:
        self._runner = runner
        weights = {name: weight_of(runner.block, name) for stage in stages for name in stage.layers}
        self._importance = {name: weight.new_zeros(len(weight)) for name, weight in weights.items()}
        self._metrics = {
            name: Statistics(1, len(weights[name]), 0, runner.device)
            for name in (stages[0].layers if stages else ())
            if len(weights[name]) <= MAX_METRIC_OUTPUTS * weights[name].shape[1]
        }
        shapes = [runner.batches[number].original.shape for number in runner.fitted]
        surplus = sum(shape[:2].numel() / shape[-1] for shape in shapes) / TOKENS_PER_CHANNEL
        self.numbers = runner.fitted[:: max(1, int(surplus))]  # of the batches to measure on

    def run(self, number: int, hidden: Tensor) -> Tensor:
        """Run the block as the runner does, and measure on the way back."""
        runner = self._runner
        with ExitStack() as hooks, repeatable_gradients(runner.device):
            for name in self._importance:
                hooks.enter_context(runner.block.get_submodule(name).register_forward_hook(partial(self._watch, name)))
            hidden = hidden.detach().requires_grad_()
            output = runner.run(number, hidden)
            generator = torch.Generator(runner.device).manual_seed(number)
            noise = torch.randn(output.shape, generator=generator, dtype=output.dtype, device=output.device)
            torch.autograd.grad(output, hidden, noise * output_weights(output.detach()).sqrt())
        return output.detach()

    def importance(self, stage: Stage, workers: Workers) -> Tensor:
        """The importance of each of the stage's outputs [N]."""
        importance = torch.cat([self._importance[name] for name in stage.layers])
        workers.add_up(importance)
        return (importance / importance.mean()).nan_to_num(1, 1, 1) + FLOOR

    def metrics(self, stage: Stage, workers: Workers) -> dict[tuple[int, int], Tensor]:
        """How the errors of the stage's outputs combine, by range of rows."""
        found, start = {}, 0
        for name in stage.layers:
            outputs = len(self._importance[name])
            if name in self._metrics:
                statistics = self._metrics.pop(name).total(workers)
                own = energies(statistics.hessian)
                own.mul_(1 + METRIC_DAMPING + outputs / statistics.tokens.clamp(min=1)).add_(own.mean() * FLOOR)
                if own.isfinite().all() and own.all():
                    found[start, start + outputs] = statistics.hessian
            start += outputs
        return found

    def _watch(self, name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(self._add, name))

    def _add(self, name: str, gradient: Tensor) -> None:
        gradient = gradient.flatten(0, -2)
        energy = gradient.square()
        self._importance[name] += energy.sum(0)
        if name in self._metrics:
            size = energy.sum(1).sqrt()
            self._metrics[name].add(0, gradient, None, 1 / (size + size.mean() * FLOOR + TINY))  # or a few tokens rule
            self._metrics[name].tokens += len(gradient)
