"""A linear layer with 4-bit weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from awq.errors import AWQError
from awq.formats import gemm
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16


class QuantLinear(nn.Module):
    """Holds its weight once, in the layout of its device's kernels. Its state dict is in the AWQ GEMM format."""

    packed: Tensor
    bias: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.in_features = weight.in_features
        self.out_features = weight.out_features
        self.group_size = weight.group_size
        self._scale_dtype = weight.scales.dtype
        self.register_buffer("packed", w4a16.pack(weight), persistent=False)
        self.register_buffer("bias", None if bias is None else bias.detach().to(weight.q.device))

    def forward(self, x: Tensor) -> Tensor:
        buffers: dict[str, Any] = self._buffers  # Module.__getattr__ would add a tenth to the cost of a call
        return w4a16.linear(x, buffers["packed"], buffers["bias"], self.out_features, self.in_features, self.group_size)

    def unpack(self) -> QuantizedWeight:
        """Exactly the weight that the layer was given."""
        return self._unpack(self.packed)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"group_size={self.group_size}, bias={self.bias is not None}"
        )

    def _unpack(self, packed: Tensor) -> QuantizedWeight:
        weight = w4a16.unpack(packed, self.out_features, self.in_features, self.group_size)
        return QuantizedWeight(weight.q, weight.zeros, weight.scales.to(self._scale_dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantLinear":
        """Behind `.to()`, `.cuda()` and the like: another kind of device has another layout."""
        before = self.packed
        super()._apply(fn, recurse)
        device = self.packed.device
        if device.type != before.device.type:
            self.packed = before  # stays whole if repacking runs out of memory
            self.packed = w4a16.pack(self._unpack(before).to(device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in gemm.pack(self.unpack()).items()})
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
        keys = {name: prefix + name for name in gemm.TENSOR_NAMES}
        missing = [key for key in keys.values() if key not in state_dict]
        missing_keys.extend(missing)
        if not missing:
            try:
                self._replace(gemm.unpack({name: state_dict[key].to(self.packed.device) for name, key in keys.items()}))
            except AWQError as error:
                error_msgs.append(f"{prefix.rstrip('.')}: {error}")
        rest = {key: value for key, value in state_dict.items() if key not in keys.values()}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _replace(self, weight: QuantizedWeight) -> None:
        found = (weight.out_features, weight.in_features, weight.group_size)
        expected = (self.out_features, self.in_features, self.group_size)
        if found != expected:
            raise AWQError(f"The outputs, inputs and group size are {found}, and the layer's are {expected}.")
        self.packed = w4a16.pack(weight)
        self._scale_dtype = weight.scales.dtype
