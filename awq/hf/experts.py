"""Routed experts, whether transformers keeps them as a list of modules or fused in 3-D parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from awq.modules.experts import NAMES, can_replace_experts

SPELLINGS = (NAMES, ("w1", "w3", "w2"))  # of gate, up and down

Matrices = tuple[Tensor, Tensor, Tensor]  # gate [I, H], up [I, H], down [H, I]


@dataclass(frozen=True)
class ExpertGroup:
    """Experts that each compute `down(activation(gate(x)) * up(x))`, without biases. Names are within a block."""

    module: str  # if fused, it is called with tokens [T, H], expert indices [T, k] and weights [T, k]
    parent: str | None  # if it is a list: the module that routes tokens and loops over it
    count: int
    spelling: tuple[str, str, str]

    def names(self, index: int) -> tuple[str, str, str]:
        gate, up, down = (f"{self.module}.{index}.{name}" for name in self.spelling)
        return gate, up, down

    def layers(self) -> list[str]:
        return [name for index in range(self.count) for name in self.names(index)]

    def weights(self, block: nn.Module, index: int) -> Matrices:
        """Views of the block's own tensors."""
        if self.parent is not None:
            gate, up, down = (block.get_parameter(f"{name}.weight").detach() for name in self.names(index))
            return gate, up, down
        gate, up = block.get_parameter(f"{self.module}.gate_up_proj").detach()[index].chunk(2)
        return gate, up, block.get_parameter(f"{self.module}.down_proj").detach()[index]

    def activation(self, block: nn.Module) -> Callable[[Tensor], Tensor]:
        owner: Any = block.get_submodule(self.module if self.parent is None else f"{self.module}.0")
        return owner.act_fn

    def parked(self, block: nn.Module) -> nn.Module:
        """A stand-in that leaves the weights where they are, and converts one expert at a time as it runs."""
        activation = self.activation(block)
        return _ParkedExperts(_ParkedExpert(self.weights(block, index), activation) for index in range(self.count))


def find_experts(block: nn.Module) -> list[ExpertGroup]:
    """The groups of experts that awq can quantize. Works on a skeleton too."""
    groups = []
    for name, module in block.named_modules():
        parent, _, last = name.rpartition(".")
        if last != "experts":
            continue
        if isinstance(module, nn.ModuleList):
            fitting = [names for names in SPELLINGS if module and all(_is_gated(expert, names) for expert in module)]
            groups += [ExpertGroup(name, parent, len(module), names) for names in fitting if parent]
        elif can_replace_experts(block.get_submodule(parent)):
            groups.append(ExpertGroup(name, None, len(module.get_parameter("down_proj")), NAMES))
    return groups


def is_router(block: nn.Module, name: str) -> bool:
    """Whether a module chooses experts, or is part of one that does."""
    parts = name.split(".")
    return any(
        part == "router" or (part == "gate" and hasattr(block.get_submodule(".".join(parts[:depth])), "experts"))
        for depth, part in enumerate(parts)
    )


def _is_gated(expert: nn.Module, spelling: tuple[str, str, str]) -> bool:
    parameters = {name for name, _ in expert.named_parameters()}
    return parameters == {f"{name}.weight" for name in spelling} and hasattr(expert, "act_fn")


class _ParkedExpert(nn.Module):
    def __init__(self, weights: Matrices, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weights, self.activation = weights, activation

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():
            return x
        gate, up, down = (weight.to(x.device).to(x.dtype) for weight in self.weights)
        return F.linear(self.activation(F.linear(x, gate)) * F.linear(x, up), down)


class _ParkedExperts(nn.ModuleList):
    """Serves both as a list and as a fused module."""

    @property
    def num_experts(self) -> int:
        return len(self)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden_states)
        for index in top_k_index.unique().tolist():
            if 0 <= index < len(self):
                tokens, slots = torch.where(top_k_index == index)
                result[tokens] += self[index](hidden_states[tokens]) * top_k_weights[tokens, slots, None]
        return result
