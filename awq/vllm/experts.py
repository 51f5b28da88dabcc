"""Routed experts. vLLM routes the tokens, runs any shared expert, and adds up the ranks' results."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from awq.errors import InputError
from awq.formats.base import Format
from awq.ops import moe
from awq.ops.moe.activation import UNGATED
from awq.ops.moe.stack import Expert
from awq.quant.spec import WeightSpec
from awq.vllm.shard import Loader, Shard, hold

FIRST, DOWN = "w13_", "w2_"  # how vLLM's names for the parameters start
_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_tanh", "relu2_no_mul": UNGATED}  # by vLLM's names


class PackedExpertsMethod(FusedMoEMethodBase):
    def __init__(self, layer: Any, format: Format, first: WeightSpec, down: WeightSpec) -> None:
        super().__init__(config := layer.moe_config)
        obstacles = {
            f"the activation {config.activation.value}": config.activation.value not in _ACTIVATIONS,
            "a clamped gate": layer.swiglu_limit is not None,
            "biases": config.has_bias,
            "activation order": first.activation_order or down.activation_order,
            "LoRA enabled": config.is_lora_enabled,
            "all-to-all kernels": config.moe_parallel_config.use_all2all_kernels,
            "load balancing": config.moe_parallel_config.enable_eplb,
        }
        if obstacle := next((name for name, holds in obstacles.items() if holds), None):
            raise InputError(f"The plugin takes no experts with {obstacle}.")
        self.activation = _ACTIVATIONS[config.activation.value]
        hidden, inner, dtype = config.hidden_dim, config.intermediate_size_per_partition, layer.params_dtype
        self.shards = {
            FIRST: Shard(format, first, (inner,) * (1 + config.is_act_and_mul), hidden, hidden, 0, dtype),
            DOWN: Shard(format, down, (hidden,), inner, inner * config.tp_size, config.tp_rank, dtype),
        }
        moe.require_kernel(self.shards[DOWN].device, config.num_local_experts, hidden, inner)

    def create_weights(self, layer: nn.Module, num_experts: int, *_: Any, weight_loader: Loader, **__: Any) -> None:
        for prefix, shard in self.shards.items():
            for name, data in shard.allocate(num_experts).items():
                load = weight_loader if name == shard.format.codes else shard.with_own_groups(name, weight_loader)
                # With "channel", vLLM divides scales and zero points by their outputs, and leaves their groups to us.
                _register(layer, prefix + name, data, load, quant_method="channel", is_transposed=shard.is_transposed)
            for name, load in shard.unneeded.items():
                _register(layer, prefix + name, torch.empty(0), load)

    def process_weights_after_loading(self, layer: Any) -> None:
        stack = moe.pack(self._experts(layer), layer.local_num_experts)
        for (prefix, shard), weight in zip(self.shards.items(), (stack.gate_up, stack.down), strict=True):
            hold((getattr(layer, prefix + name) for name in shard.axes), weight.words)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        if (places := layer.expert_map) is not None:  # -1 for an expert on another rank, which adds nothing here
            topk_ids = places[topk_ids]
        if layer.apply_router_weight_on_input:  # each token then has one expert
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        first, down = (shard.packed(getattr(layer, key + shard.format.codes)) for key, shard in self.shards.items())
        return moe.experts(x, topk_ids, topk_weights, moe.Stack(first, down), self.activation)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        """Only vLLM's own kernels need one."""

    def _experts(self, layer: Any) -> Iterator[Expert]:
        for index in range(layer.local_num_experts):
            first, down = (
                shard.unpack({name: getattr(layer, prefix + name).data[index] for name in shard.axes})
                for prefix, shard in self.shards.items()
            )
            parts = (each.split(down.in_features) for each in (first.q, first.zeros, first.scales))
            yield (
                *(replace(first, q=q, zeros=zeros, scales=scales) for q, zeros, scales in zip(*parts, strict=True)),
                down,
            )


def _register(layer: nn.Module, name: str, data: Tensor, load: Loader, **hints: Any) -> None:
    layer.register_parameter(name, parameter := nn.Parameter(data, requires_grad=False))
    vars(parameter).update(hints, weight_loader=load)
