"""A linear layer with 4-bit weights, and 16-bit inputs or inputs that it transforms and rounds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from awq.errors import AWQError, InputError
from awq.formats import TRANSFORMED, output_format
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight, Transform
from awq.ops import integer, kronecker, w4a16
from awq.quant.spec import Shape


class Rounding(NamedTuple):
    """A transform less its factors, as `integer.linear` takes it."""

    columns: int
    clip: float
    bits: int


class QuantLinear(nn.Module):
    """Holds its weight once, in the layout of its device's kernels. Its state dict is in `format`."""

    packed: Tensor
    bias: Tensor | None
    input_order: Tensor | None
    scale_rest: Tensor | None  # int8 [N, G], in units of the last place: what packing rounds off fp32 scales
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
        self._hold(weight)
        self.register_buffer("bias", None if bias is None else bias.detach().to(weight.q.device))

    def forward(self, x: Tensor) -> Tensor:
        buffers: dict[str, Any] = self._buffers  # Module.__getattr__ would add a tenth to the cost of a call
        if buffers["packed"].is_cpu is not self._has_cpu_layout:
            self._follow_raw_move()
        if (order := buffers["input_order"]) is not None and x.shape[-1:] == order.shape:  # else the op refuses it
            x = x.index_select(-1, order.to(x.device))
        packed, bias = buffers["packed"], buffers["bias"]
        if self.rounding is None:
            return w4a16.linear(x, packed, bias, self.out_features, self.in_features, self.group_size)
        return integer.linear(x, packed, bias, buffers["factors"], self.out_features, self.in_features, *self.rounding)

    def unpack(self) -> QuantizedWeight:
        """Exactly the weight that the layer was given."""
        self._follow_raw_move()
        weight = self._unpack(self.packed)
        scales = weight.scales.to(self.spec.scale_dtype)
        if self.scale_rest is not None:
            scales = (scales.view(torch.int32) + self.scale_rest).view(torch.float32)
        return QuantizedWeight(
            weight.q, weight.zeros, scales, self.input_order, self._transform(), symmetric=self.spec.symmetric
        )

    def extra_repr(self) -> str:
        kind = f"group_size={self.group_size}" if self.rounding is None else f"scheme={self.spec.scheme}"
        return f"in_features={self.in_features}, out_features={self.out_features}, {kind}, bias={self.bias is not None}"

    def _hold(self, weight: QuantizedWeight) -> None:
        scales, rest = weight.scales, None
        if scales.dtype == torch.float32:
            scales = w4a16.round_scales(scales)
            rest = (weight.scales.view(torch.int32) - scales.view(torch.int32)).to(torch.int8)
        packed = w4a16.pack(QuantizedWeight(weight.q, weight.zeros, scales))
        factors = rounding = None
        if (transform := weight.transform) is not None:
            factors = kronecker.pack(transform.left.to(packed.device), transform.right.to(packed.device))
            rounding = Rounding(len(transform.right), transform.clip, transform.bits)
        buffers = {"packed": packed, "input_order": weight.input_order, "scale_rest": rest, "factors": factors}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=tensor is None)  # else accelerate tries to move a None
        self.spec, self.rounding, self._has_cpu_layout = weight.spec, rounding, packed.is_cpu

    def _transform(self) -> Transform | None:
        if self.factors is None or self.rounding is None:
            return None
        columns, clip, bits = self.rounding
        return Transform(*kronecker.unpack(self.factors, self.in_features // columns, columns), clip, bits)

    def _unpack(self, packed: Tensor) -> QuantizedWeight:
        return w4a16.unpack(packed, self.out_features, self.in_features, self.group_size)

    def _repack(self, packed: Tensor, device: torch.device) -> None:
        self.packed = w4a16.pack(self._unpack(packed).to(device))
        self._has_cpu_layout = self.packed.is_cpu

    def _follow_raw_move(self) -> None:
        """accelerate moves buffers one by one, past `_apply`, and so leaves one device's layout on another."""
        packed = self.packed
        if packed.is_cpu is not self._has_cpu_layout:
            self._repack(packed.to("cpu" if self._has_cpu_layout else "cuda"), packed.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantLinear":
        """Behind `.to()`, `.cuda()` and the like: another kind of device has another layout."""
        self._follow_raw_move()
        before = self.packed
        device = fn(before.new_empty(0)).device
        if device.type != before.device.type:
            self._repack(before, device)  # first, so that the layer stays whole if memory runs out
        super()._apply(fn, recurse)
        w4a16.cuda.settle(self.packed)  # it waits for the stream, and so for the factors too
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: part for name, part in self.format.pack(self.unpack()).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # The state dict says whether it has activation order.
        spec, shape = replace(self.spec, activation_order=False), Shape(self.out_features, self.in_features)
        layout = self.format.layout(spec, shape)
        found = {name: state_dict[prefix + name] for name in layout if prefix + name in state_dict}
        missing = [prefix + name for name, part in layout.items() if part.required and name not in found]
        missing_keys.extend(missing)
        if not missing:
            try:
                tensors = {name: tensor.to(self.packed.device) for name, tensor in found.items()}
                self._hold(self.format.unpack(tensors, spec, shape))
            except AWQError as error:
                error_msgs.append(f"{prefix.rstrip('.')}: {error}")
        rest = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in layout}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
