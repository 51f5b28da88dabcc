"""peft's plain LoRA layers in a transformers model, read into the engine's stacks. peft itself isn't imported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from awq.engine.weights import LoraStack

_LAYERS = ("peft.tuners.lora.layer.Linear", "awq.integrations.peft.QuantLoraLinear")


def is_lora(module: nn.Module) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" in _LAYERS


def is_plain(layer: Any) -> bool:
    """Whether each of a LoRA layer's adapters only adds the product of its two matrices."""
    variants = getattr(layer, "lora_variant", None) or any(layer.use_dora.values())
    return not (variants or layer.merged or any(up.bias is not None for up in layer.lora_B.values()))


def base_of(layer: Any) -> Any:
    return layer.base_layer if is_lora(layer) else layer


def unwrapped(model: Any) -> Any:
    """The transformers model in peft's wrapper for LoRA, whose layers then hold the adapters."""
    return model.get_base_model() if type(getattr(model, "base_model", None)).__name__ == "LoraModel" else model


def active_adapters(layers: Sequence[Any]) -> set[tuple[str, ...]]:
    """The adapters that each layer is set to apply."""
    return {() if layer.disable_adapters else tuple(layer.active_adapters) for layer in layers}


class LoraCopy:
    """The `stack` for layers that run as one matmul. `refresh` fills it from their adapters."""

    def __init__(self, layers: Sequence[Any], names: Sequence[str], dtype: torch.dtype, device: torch.device) -> None:
        self._parts: list[tuple[Any, str, slice, slice]] = []  # a layer, an adapter, and their outputs and ranks
        owners: list[int] = []
        outputs = 0
        for layer in layers:
            rows = slice(outputs, outputs := outputs + base_of(layer).out_features)
            for name, down in layer.lora_A.items() if is_lora(layer) else ():
                self._parts.append((layer, name, rows, slice(len(owners), len(owners) + down.out_features)))
                owners += [names.index(name)] * down.out_features
        self.stack = LoraStack(
            down=torch.zeros(len(owners), base_of(layers[0]).in_features, dtype=dtype, device=device),
            up=torch.zeros(outputs, len(owners), dtype=dtype, device=device),
            owners=torch.tensor(owners, dtype=torch.int32, device=device),
        )

    def refresh(self) -> None:
        for layer, name, rows, ranks in self._parts:
            self.stack.down[ranks] = layer.lora_A[name].weight
            self.stack.up[rows, ranks] = layer.lora_B[name].weight * layer.scaling[name]
