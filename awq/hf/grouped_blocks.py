"""Sparse blocks that run their experts in a way of their own, with one call of them in its place."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor, nn


class GroupedBlock(nn.Module):
    """A base that goes before the class of such a block, and overrides the method that runs them."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _new_block, (type(self).__bases__[-1],), self.__getstate__()


class _SoftmaxBlock(GroupedBlock):
    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        if self.training and (jitter := getattr(self, "jitter_noise", 0)):
            x = x * torch.empty_like(x).uniform_(1 - jitter, 1 + jitter)
        logits = self.gate(x)
        weights, indices = logits.float().softmax(dim=1).topk(self.top_k)
        if getattr(self, "norm_topk_prob", True):
            weights = weights / weights.sum(dim=1, keepdim=True)
        y = self.experts(x, indices, weights)
        if hasattr(self, "shared_expert"):
            y = y + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
        return y.view_as(hidden_states), logits


class _DeepseekBlock(GroupedBlock):
    def moe(self: Any, hidden_states: Tensor, topk_indices: Tensor, topk_weights: Tensor) -> Tensor:
        return self.experts(hidden_states, topk_indices, topk_weights)


class _Llama4Block(GroupedBlock):
    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Its routing weights scale an expert's input, so each choice of a token goes in as a token of its own."""
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        weights, indices = scores.topk(self.top_k)
        rows = (x[:, None] * weights[..., None]).flatten(0, 1)
        y = self.experts(rows, indices.view(-1, 1), rows.new_ones(len(rows), 1))
        return self.shared_expert(x) + y.unflatten(0, indices.shape).sum(1), logits


class _DbrxBlock(GroupedBlock):
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        weights, indices = self.route_tokens_to_experts(self.router(hidden_states))
        return self.experts(hidden_states.flatten(0, -2), indices, weights).view_as(hidden_states)


_LOOPING_BLOCKS: dict[str, type[GroupedBlock]] = {
    **{f"{family}SparseMoeBlock": _SoftmaxBlock for family in ("Mixtral", "Qwen2Moe", "Qwen3Moe", "Olmoe")},
    "DeepseekV3MoE": _DeepseekBlock,
}
_FUSED_BLOCKS: dict[str, type[GroupedBlock]] = {"Llama4TextMoe": _Llama4Block, "DbrxFFN": _DbrxBlock}


def is_known_block(block: nn.Module) -> bool:
    """Whether `without_loop` takes the block's class."""
    known = _LOOPING_BLOCKS if transformers.__version__.startswith("4.") else {}  # 5 has fused their experts
    return type(block).__name__ in known | _FUSED_BLOCKS and type(block).__module__.startswith("transformers.")


@functools.cache
def without_loop(stock: type) -> type:
    """A subclass, since transformers finds the blocks whose router logits it records by their class."""
    return type(stock.__name__, ((_LOOPING_BLOCKS | _FUSED_BLOCKS)[stock.__name__], stock), {"__module__": __name__})


def _new_block(stock: type) -> object:
    return object.__new__(without_loop(stock))
