"""The block that the solver changes: an fp32 copy whose parameters always equal what the checkpoint will hold."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from awq.formats.plain import Transform
from awq.hf.experts import parked_copy
from awq.hf.tree import set_parameter, weight_of
from awq.quantize.solve.checks import require_finite
from awq.quantize.solve.codes import RoundedWeight, rescaled
from awq.quantize.solve.rotate.inputs import rounding_hook
from awq.quantize.solve.scales import storable_in_norm, storable_in_scales
from awq.quantize.trace.structure import Experts, Fold


class WorkingBlock:
    def __init__(self, name: str, original: nn.Module, experts: Sequence[Experts], device: torch.device) -> None:
        self.name, self._original = name, original
        self.module = parked_copy(original, experts, device)
        self.layers: dict[str, RoundedWeight] = {}  # those rounded so far, on the device
        self._changed: dict[str, None] = {}

    def weight(self, module: str) -> Tensor:
        return weight_of(self.module, module)

    def set_layer(self, name: str, weight: RoundedWeight) -> None:
        self.layers[name] = weight
        set_parameter(self.module, f"{name}.weight", weight.dequantize())

    def round_inputs(self, layers: Sequence[str], scales: Tensor, transform: Transform) -> None:
        """From now on these layers, which are yet to be rounded, get their input divided by `scales`, and round it."""
        hook = rounding_hook(transform, len(layers))
        for name in layers:
            set_parameter(self.module, f"{name}.weight", self.weight(name) * scales)
            self.module.get_submodule(name).register_forward_pre_hook(hook)

    def as_stored(self, parameter: str, value: Tensor) -> Tensor:
        return value.to(self.stored_type(parameter)).float()

    def store(self, parameter: str, value: Tensor) -> None:
        value = self.as_stored(parameter, value)
        require_finite(self.name, [parameter.rpartition(".")[0]], "Its weights overflow once scaled", value[None])
        set_parameter(self.module, parameter, value)
        self._changed[parameter] = None

    def multiply(self, modules: Sequence[str], scales: Tensor) -> None:
        """Multiply the input channels of modules that stay dense."""
        for name in modules:
            self.store(f"{name}.weight", self.weight(name) * scales)

    def fold(self, fold: Fold, readers: Sequence[str], wanted: Tensor) -> Tensor:
        """Fold the nearest scales [K] that the source's storage can express, and return them."""
        divisor, rounded = fold.source_scales(self.module, wanted), self.layers.get(fold.source)
        weight = f"{fold.source}.weight"
        if rounded is not None:
            divisor = storable_in_scales(divisor, rounded.scales)
        elif self.weight(fold.source).dim() == 1:
            divisor = storable_in_norm(divisor, self.weight(fold.source), fold.offset, self.stored_type(weight))

        scales = divisor[fold.channels]
        fold.apply(self.module, scales)
        for name, parameter in list(self.module.get_submodule(fold.source).named_parameters(prefix=fold.source)):
            if name == weight and rounded is not None:  # dividing a row's scales divides the row, and no code changes
                self.set_layer(fold.source, rescaled(rounded, 1 / divisor[:, None]))
            else:
                self.store(name, parameter)
        self.multiply(readers, scales)
        return scales

    def changed_parameters(self) -> dict[str, Tensor]:
        """The dense parameters that have changed, on the host and in their stored types."""
        return {
            name: self.module.get_parameter(name).detach().to("cpu", self.stored_type(name)) for name in self._changed
        }

    def stored_type(self, parameter: str) -> torch.dtype:
        return self._original.get_parameter(parameter).dtype
