"""A linear layer with quantized weights, and 16-bit inputs or inputs that it transforms and rounds."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from awq.errors import InputError
from awq.formats import TRANSFORMED, output_format
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight, Transform
from awq.modules.packed import Form, PackedModule, join_scales, split_scales
from awq.ops import integer, kronecker, w4a16
from awq.ops.w4a16 import PackedWeight
from awq.quant.spec import Shape


class Rounding(NamedTuple):
    """A transform less its factors, as `integer.linear` takes it."""

    columns: int
    clip: float
    bits: int


class QuantLinear(PackedModule):
    """A linear layer that holds its weight once, in its device's kernel layout. Its state dict is in `format`."""

    packed: Tensor  # the words of `packed_weight`
    bias: Tensor | None
    input_order: Tensor | None
    factors: Tensor | None  # of the weight's transform, packed alike on every device
    rounding: Rounding | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None, format: Format | None = None) -> None:
        super().__init__()
        format = format or output_format(weight.spec)
        if (format == TRANSFORMED) != (weight.transform is not None):
            raise InputError(
                f"The format {format.name} can't hold a layer with {weight.spec.input_bits or 16}-bit inputs."
            )
        self.in_features = weight.in_features
        self.out_features = weight.out_features
        self.group_size = weight.group_size
        self.format = format
        self._pack(iter([weight]))
        self.register_buffer("bias", None if bias is None else bias.detach().to(weight.q.device))

    @property
    def packed_weight(self) -> PackedWeight:
        """The weight as the matmuls take it, without its order of inputs and its transform."""
        return self._packed("packed")

    def forward(self, x: Tensor) -> Tensor:
        weight = self._packed("packed")
        buffers: dict[str, Any] = self._buffers  # faster than Module.__getattr__
        if (order := buffers["input_order"]) is not None and x.shape[-1:] == order.shape:  # else the op refuses it
            x = x.index_select(-1, order.to(x.device))
        if (rounding := self.rounding) is None:
            return w4a16.linear(x, weight, buffers["bias"])
        return integer.linear(x, weight, buffers["bias"], buffers["factors"], *rounding)

    def unpack(self) -> QuantizedWeight:
        """Exactly the weight that the layer was given."""
        weight = join_scales(w4a16.unpack(self.packed_weight), self.scale_rest)
        return replace(weight, input_order=self.input_order, transform=self._transform())

    def extra_repr(self) -> str:
        kind = (
            f"bits={self.spec.bits}, group_size={self.group_size}"
            if self.rounding is None
            else f"scheme={self.spec.scheme}"
        )
        return f"in_features={self.in_features}, out_features={self.out_features}, {kind}, bias={self.bias is not None}"

    def _stored_layers(self) -> dict[str, Form]:
        spec = replace(self.spec, activation_order=False)  # a state dict says for itself whether it has an order
        return {"": (spec, Shape(self.out_features, self.in_features))}

    def _weights(self) -> list[QuantizedWeight]:
        return [self.unpack()]

    def _pack(self, weights: Iterator[QuantizedWeight]) -> None:
        (weight,) = weights
        plain, rest = split_scales(replace(weight, input_order=None, transform=None))
        packed, device = w4a16.pack(plain), weight.q.device
        factors = rounding = None
        if (transform := weight.transform) is not None:
            factors = kronecker.pack(transform.left.to(device), transform.right.to(device))
            rounding = Rounding(len(transform.right), transform.clip, transform.bits)
        self._hold({"packed": packed}, input_order=weight.input_order, scale_rest=rest, factors=factors)
        self.spec, self.rounding = weight.spec, rounding

    def _transform(self) -> Transform | None:
        if self.factors is None or self.rounding is None:
            return None
        columns, clip, bits = self.rounding
        return Transform(*kronecker.unpack(self.factors, self.in_features // columns, columns), clip, bits)
