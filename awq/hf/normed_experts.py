"""Experts whose outputs pass through a norm before the router's weights mix them, as Ergo's and Muse Spark's do."""

import inspect

import torch
from torch import Tensor, nn

from awq.hf.tree import working_copy
from awq.modules.experts import QuantExperts

NORM = "post_expert_norm"


class NormedExperts(QuantExperts):
    """The grouped kernel gives each choice's own output if every choice is a token of its own."""

    post_expert_norm: nn.Module

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, weights = top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1)  # [T * k, 1]
        x = hidden_states.flatten(0, -2).repeat_interleave(top_k_index.shape[-1], 0)
        outputs = super().forward(x, experts, torch.ones_like(weights))
        mixed = _normalize(self.post_expert_norm, outputs, experts[:, 0].clamp(0, self.num_experts - 1)) * weights
        return mixed.view(*top_k_index.shape, -1).sum(-2).to(x.dtype).view_as(hidden_states)


def outlasts_quantizing(key: str) -> bool:
    """Whether a tensor of a layer, or of a module of experts, stays as it is when their weights are quantized."""
    return key.endswith(".bias") or f".{NORM}." in key


def norm_of(experts: nn.Module) -> nn.Module | None:
    return experts._modules.get(NORM)


def finish(norm: nn.Module | None, expert: int, output: Tensor) -> Tensor:
    """One expert's outputs [T, H] as the router's weights meet them. The norm stays where it is."""
    if norm is None:
        return output
    experts = torch.full(output.shape[:1], expert, device=output.device)
    return _normalize(working_copy(norm, output.device, output.dtype), output, experts)


def _normalize(norm: nn.Module, outputs: Tensor, experts: Tensor) -> Tensor:
    """Some norms have a weight for each expert."""
    is_by_expert = len(inspect.signature(type(norm).forward).parameters) > 2
    normed: Tensor = norm(outputs, experts) if is_by_expert else norm(outputs)
    return normed
