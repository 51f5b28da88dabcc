"""transformers 4's sparse blocks, with one call of their experts in place of their own loop over them."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


class GroupedBlock(nn.Module):
    """A base that goes before the class of a transformers 4 block, and overrides the method that loops."""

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


_LOOPING_BLOCKS: dict[str, type[GroupedBlock]] = {
    **{f"{family}SparseMoeBlock": _SoftmaxBlock for family in ("Mixtral", "Qwen2Moe", "Qwen3Moe", "Olmoe")},
    "DeepseekV3MoE": _DeepseekBlock,
}


def is_known_loop(block: nn.Module) -> bool:
    """Whether `without_loop` takes the block's class."""
    return type(block).__name__ in _LOOPING_BLOCKS and type(block).__module__.startswith("transformers.")


@functools.cache
def without_loop(stock: type) -> type:
    """A subclass, since transformers finds the blocks whose router logits it records by their class."""
    return type(stock.__name__, (_LOOPING_BLOCKS[stock.__name__], stock), {"__module__": __name__})


def _new_block(stock: type) -> object:
    return object.__new__(without_loop(stock))
