"""What AutoAWQ's layer classes share."""

from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from awq.compat.repacking import stored_linear
from awq.errors import InputError
from awq.formats import GEMM, GEMV
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight
from awq.quant.choices import PER_CHANNEL
from awq.quant.packing import CODE_BITS, CODES_PER_WORD
from awq.quant.spec import Shape, WeightSpec

LayerT = TypeVar("LayerT", bound="StoredLinear")


class StoredLinear(nn.Module):
    """A 4-bit layer whose buffers are a checkpoint's tensors, for code that reads or fills them itself.

    The kernels run on a second, repacked copy. awq's own loader makes `QuantLinear`s, which hold only that.
    """

    format: ClassVar[Format]
    qweight: Tensor
    qzeros: Tensor
    scales: Tensor
    bias: Tensor | None

    def __init__(
        self,
        w_bit: int,
        group_size: int,
        in_features: int,
        out_features: int,
        bias: bool,
        dev: Any,
        training: bool = False,
    ) -> None:
        super().__init__()
        self.w_bit, self.in_features, self.out_features = w_bit, in_features, out_features
        self.group_size = in_features if group_size == PER_CHANNEL else group_size
        self.training = training
        if w_bit != CODE_BITS:
            raise InputError(f"awq supports only {CODE_BITS} bits, not {w_bit}.")
        if self.group_size < 1 or in_features % self.group_size or out_features % CODES_PER_WORD:
            raise InputError(
                f"A layer of {in_features} inputs and {out_features} outputs can't be packed in groups of "
                f"{group_size}: the group must divide the inputs, and {CODES_PER_WORD} the outputs."
            )
        for name, part in self.format.layout(WeightSpec(self.group_size), Shape(out_features, in_features)).items():
            assert part.shape is not None
            self.register_buffer(name, torch.zeros(part.shape, dtype=part.dtype or torch.float16, device=dev))
        self.register_buffer("bias", torch.zeros(out_features, dtype=torch.float16, device=dev) if bias else None)

    @classmethod
    def from_linear(
        cls: type[LayerT],
        linear: nn.Linear,
        w_bit: int,
        group_size: int,
        init_only: bool = False,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
    ) -> LayerT:
        """Rounds the layer's weight to the grid of `scales` and `zeros`; with `init_only`, takes only its shape."""
        dense = linear.weight.detach()
        layer = cls(w_bit, group_size, linear.in_features, linear.out_features, linear.bias is not None, dense.device)
        if init_only:
            return layer
        groups, by_group = linear.in_features // layer.group_size, cls.format == GEMM
        shape = (groups, linear.out_features) if by_group else (linear.out_features, groups)
        if scales is None or zeros is None or not scales.shape == zeros.shape == shape:
            raise InputError(f"from_linear needs `scales` and `zeros` of the shape {list(shape)}, or init_only=True.")
        scales, zeros = ((grid.T if by_group else grid).detach().to(dense.device) for grid in (scales, zeros))
        scales, zeros = scales.half(), zeros.float().round()
        top = WeightSpec(group_size, w_bit).max_code
        levels = dense.float().unflatten(1, (-1, layer.group_size)) / scales.float().unsqueeze(-1)
        if not (levels.isfinite().all() and scales.isfinite().all() and zeros.min() >= 0 and zeros.max() <= top):
            raise InputError(f"Weights and scales must be finite in fp16, no scale 0, and the zeros 0 to {top}.")
        codes = (levels.round() + zeros.unsqueeze(-1)).clamp(0, top).flatten(1)
        for name, tensor in cls.format.pack(QuantizedWeight(codes.byte(), zeros.byte(), scales)).items():
            setattr(layer, name, tensor)
        if linear.bias is not None:
            layer.bias = linear.bias.detach().to(torch.float16, copy=True)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        tensors = {"qweight": self.qweight, "qzeros": self.qzeros, "scales": self.scales}
        return stored_linear(x, self.format, tensors, self.group_size, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"group_size={self.group_size}, bias={self.bias is not None}"
        )


class WQLinear_GEMM(StoredLinear):
    format = GEMM


class WQLinear_GEMV(StoredLinear):
    format = GEMV
