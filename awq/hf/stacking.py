"""How the few large parameters of a fused module of experts hold each expert's layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from awq.modules.experts import NAMES

GATE, UP, DOWN = NAMES
FUSED_GATE_UP, FUSED_DOWN = "gate_up_proj", "down_proj"  # in the usual layout, [E, 2I, H] and [E, H, I]
_BIAS = "_bias"  # after the name of a parameter with weights


@dataclass(frozen=True)
class Stacking:
    """A checkpoint with quantized experts names each one's layers, as `<experts>.<index>.gate_proj` and so on."""

    count: int
    holders: Mapping[str, tuple[str, ...]]  # by parameter: the layers whose weights or biases it stacks by rows
    transposed: tuple[str, ...] = ()  # the parameters that are [E, inputs, outputs]
    is_interleaved: bool = False  # the rows of gate and up alternate

    @property
    def layers(self) -> tuple[str, ...]:
        """Gate, up and down. Experts without a gate have the last two."""
        return tuple(dict.fromkeys(layer for layers in self.holders.values() for layer in layers))

    @property
    def biases(self) -> list[str]:
        return [parameter for parameter in self.holders if parameter.endswith(_BIAS)]

    def views(self, parameter: str, tensor: Tensor) -> dict[str, Tensor]:
        """A parameter's value as weights [E, N, K] or biases [E, N], by their names within an expert."""
        layers, kind = self.holders[parameter], "bias" if parameter in self.biases else "weight"
        if kind == "weight" and tensor.dim() == 2:  # the experts lie end to end
            tensor = tensor.unflatten(0, (self.count, -1))
        if parameter in self.transposed:
            tensor = tensor.mT
        step = len(layers)
        parts = [tensor[:, start::step] for start in range(step)] if self.is_interleaved else tensor.chunk(step, 1)
        return {f"{layer}.{kind}": part for layer, part in zip(layers, parts, strict=True)}

    def tensors(self, module: nn.Module) -> dict[str, Tensor]:
        """The `views` of all of a module's parameters, without their gradients."""
        found = (self.views(parameter, module.get_parameter(parameter).detach()) for parameter in self.holders)
        return {name: view for views in found for name, view in views.items()}


def stacking_of(module: Any) -> Stacking | None:
    """None for any module but one of unquantized, fused experts in a layout that is known here."""
    kind = type(module).__name__
    if kind == "DbrxExperts":
        count = getattr(module, "num_experts", None)  # transformers 4 calls its experts in another way
        holders = {"mlp.w1": (GATE,), "mlp.v1": (UP,), "mlp.w2": (DOWN,)}
        return count and Stacking(count, holders, transposed=("mlp.w2",))
    own = module._parameters
    name, layers = (FUSED_GATE_UP, (GATE, UP)) if FUSED_GATE_UP in own else (UP, (UP,))
    first, down = own.get(name), own.get(FUSED_DOWN)
    if first is None or down is None or not first.dim() == down.dim() == 3:
        return None
    weights: dict[str, tuple[str, ...]] = {name: layers, FUSED_DOWN: (DOWN,)}
    is_transposed = getattr(module, "is_transposed", kind == "Llama4TextExperts")
    count, hidden, intermediate = (down.mT if is_transposed else down).shape
    if (first.mT if is_transposed else first).shape != (count, len(layers) * intermediate, hidden):
        return None
    biases = {key + _BIAS: each for key, each in weights.items() if own.get(key + _BIAS) is not None}
    transposed = tuple(weights) if is_transposed else ()
    return Stacking(count, weights | biases, transposed, not getattr(module, "is_concatenated", True))
