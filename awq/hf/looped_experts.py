"""Stand-ins for transformers' experts that run them one by one, where the grouped kernel can't."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from awq.ops.moe.loop import mix


class LoopedExperts(nn.Module):
    """Quantized experts with activation order or an unusual gate, in the place of transformers 5's fused ones.

    Each expert is its gate, up and down by name, in that order. `gate` maps the first two's outputs, side by side, to
    the inputs of the last.
    """

    def __init__(self, experts: Iterable[Mapping[str, nn.Module]], gate: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        for index, layers in enumerate(experts):
            self.add_module(str(index), nn.ModuleDict(layers))
        self._gate = gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return mix(hidden_states, top_k_index, top_k_weights, len(self._modules), self._run, hidden_states.dtype)

    def _run(self, index: int, x: Tensor) -> Tensor:
        expert: Any = self._modules[str(index)]
        gate, up, down = expert.values()
        return down(self._gate(torch.cat([gate(x), up(x)], dim=-1)))


class ParkedExpert(nn.Module):
    """An unquantized expert whose gate, up and down stay where they are, and are converted on each call."""

    def __init__(self, weights: tuple[Tensor, Tensor, Tensor], activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weights, self.activation = weights, activation

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        gate, up, down = (weight.to(x.device).to(x.dtype) for weight in self.weights)
        return functional.linear(self.activation(functional.linear(x, gate)) * functional.linear(x, up), down)


class ParkedExperts(nn.ModuleList):
    """Parked experts, which serve both as a list and as a fused module."""

    @property
    def num_experts(self) -> int:
        return len(self)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return mix(hidden_states, top_k_index, top_k_weights, len(self), self._run, hidden_states.dtype)

    def _run(self, index: int, x: Tensor) -> Tensor:
        return self[index](x)
