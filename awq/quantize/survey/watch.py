"""Sums over the gradients that reach some layers' outputs.

A gradient g here is that of the logits, along noise whose covariance is the KL's own curvature. So a weight error E
adds `mean((g' E x)^2) / 2` to the KL, over tokens with inputs x.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from awq.quantize.run.distributed import Workers
from awq.quantize.solve.hessian import Statistics
from awq.quantize.solve.sensitivity import FLOOR, TINY


class Sums:
    """For layers that read one input: how much each output matters, and the inputs weighted by how much theirs do."""

    def __init__(self, outputs: int, inputs: int | None, device: torch.device) -> None:
        self.importance = torch.zeros(outputs, dtype=torch.float32, device=device)  # of g^2
        self.inputs = None if inputs is None else Statistics(1, inputs, 0, device)  # of |g|^2 x x'

    def add(self, x: Tensor, squares: Tensor) -> None:
        """Add tokens, by their inputs [T, K] and squared gradients [T, N]."""
        self.importance += squares.sum(0)
        if self.inputs is not None:
            self.inputs.add(0, x, None, squares.sum(1))
            self.inputs.tokens += len(x)

    def total(self, workers: Workers) -> "Sums":
        workers.add_up(self.importance)
        if self.inputs is not None:
            self.inputs.total(workers)
        return self


class Watch:
    """Takes the sums of layers that read one input, while `hooks` lasts. Call `add` after each pass back.

    The layers in `with_metrics` also get `sum(g g')`, which says how their outputs' errors combine.
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], with_inputs: bool, with_metrics: list[str], hooks: ExitStack
    ) -> None:
        weights = {name: layer.get_parameter("weight") for name, layer in layers.items()}
        self._widths = {name: len(weight) for name, weight in weights.items()}
        first = next(iter(weights.values()))
        self.sums = Sums(sum(self._widths.values()), first.shape[1] if with_inputs else None, first.device)
        self.metrics = {name: Statistics(1, self._widths[name], 0, first.device) for name in with_metrics}
        self._input: Tensor | None = None
        self._gradients: dict[str, Tensor] = {}
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(self._watch, name)))

    def add(self) -> None:
        x, gradients, self._input, self._gradients = self._input, self._gradients, None, {}
        if x is None or not gradients:  # no gradient passes through these layers
            return
        squares = [
            gradients[name].square() if name in gradients else x.new_zeros(len(x), width)
            for name, width in self._widths.items()
        ]
        self.sums.add(x, torch.cat(squares, 1))
        for name, metric in self.metrics.items():
            if (gradient := gradients.get(name)) is not None:
                size = gradient.norm(dim=1)
                metric.add(0, gradient, None, 1 / (size + size.mean() * FLOOR + TINY))  # or a few tokens would rule
                metric.tokens += len(gradient)

    def _watch(self, name: str, module: nn.Module, args: Any, output: Tensor) -> None:
        self._input = args[0].detach().flatten(0, -2)
        if output.requires_grad:
            output.register_hook(partial(self._keep, name))

    def _keep(self, name: str, gradient: Tensor) -> None:
        self._gradients[name] = gradient.flatten(0, -2).clone()
