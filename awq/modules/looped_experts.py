"""Quantized experts that the grouped kernel can't take: those with activation order, or with an unusual gate."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from awq.modules.quant_linear import QuantLinear


class LoopedExperts(nn.Module):
    """Stands in for transformers 5's fused experts, of which it keeps only the gate function."""

    def __init__(self, fused: Any, experts: Iterable[Mapping[str, QuantLinear]]) -> None:
        super().__init__()
        for index, layers in enumerate(experts):
            self.add_module(str(index), nn.ModuleDict(layers))
        del fused.gate_up_proj, fused.down_proj
        self._gate = fused._apply_gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden_states)
        for index in top_k_index.unique().tolist():
            expert: Any = self._modules.get(str(index))
            if expert is not None:
                tokens, ranks = torch.where(top_k_index == index)
                x = hidden_states[tokens]
                y = expert.down_proj(self._gate(torch.cat([expert.gate_proj(x), expert.up_proj(x)], dim=-1)))
                output.index_add_(0, tokens, (y * top_k_weights[tokens, ranks, None]).to(output.dtype))
        return output
