"""Stand-ins for transformers' experts that run them one by one, where the grouped kernel can't."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from awq.ops.moe.loop import mix


@dataclass(frozen=True)
class Gate:
    """What an expert makes of the outputs of its gate and up, or of its up alone: the inputs of its down."""

    function: Callable[[Tensor], Tensor]
    is_activation: bool = True  # it takes the first output, and any other multiplies its result
    is_interleaved: bool = False  # otherwise it takes both: side by side, or alternating

    def __call__(self, *outputs: Tensor) -> Tensor:
        if self.is_activation:
            activated = self.function(outputs[0])
            return activated if len(outputs) == 1 else activated * outputs[1]
        return self.function(torch.stack(outputs, -1 if self.is_interleaved else -2).flatten(-2))


class _OneByOne(nn.Module):
    """Its children are the experts, named by their numbers."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        return mix(x, top_k_index, top_k_weights, len(self._modules), self._run, x.dtype).view_as(hidden_states)

    def _run(self, index: int, x: Tensor) -> Tensor:
        raise NotImplementedError


class LoopedExperts(_OneByOne):
    """Quantized experts that no grouped kernel runs, in the place of fused ones. Each is its layers, down last."""

    def __init__(self, experts: Iterable[Mapping[str, nn.Module]], gate: Gate) -> None:
        super().__init__()
        for index, layers in enumerate(experts):
            self.add_module(str(index), nn.ModuleDict(layers))
        self._gate = gate

    def _run(self, index: int, x: Tensor) -> Tensor:
        expert: Any = self._modules[str(index)]
        *first, down = expert.values()
        return down(self._gate(*(layer(x) for layer in first)))


class ParkedExpert(nn.Module):
    """An unquantized expert whose layers stay where they are, and are converted on each call."""

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], gate: Gate, finish: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.layers, self.gate, self.finish = list(zip(weights, biases, strict=True)), gate, finish

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x

        def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return functional.linear(x, weight.to(x.device).to(x.dtype), bias if bias is None else bias.to(x))

        *first, down = self.layers
        return self.finish(linear(self.gate(*(linear(x, *layer) for layer in first)), *down))


class ParkedExperts(_OneByOne, nn.ModuleList):
    """Parked experts, which serve both as a list and as a fused module."""

    @property
    def num_experts(self) -> int:
        return len(self)

    def _run(self, index: int, x: Tensor) -> Tensor:
        return self[index](x)
