"""The plain form of a quantized weight, which every disk format and kernel layout converts through."""

from ctypes import c_float
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from awq.errors import InputError
from awq.quant.choices import SCHEMES
from awq.quant.packing import CODE_BITS
from awq.quant.spec import Shape, WeightSpec

FACTOR_DTYPE = torch.bfloat16
ACTIVATION_BITS = tuple(filter(None, SCHEMES.values()))


@dataclass(frozen=True, eq=False)
class Transform:
    """How a layer's inputs become integers.

    A token, read as a matrix X [A, B], becomes `left @ X @ right.T`. That is rounded to signed codes of `bits` bits,
    with a scale that puts the highest code at `clip` times its largest magnitude.
    """

    left: Tensor  # FACTOR_DTYPE [A, A]
    right: Tensor  # FACTOR_DTYPE [B, B]
    clip: float  # rounded to fp32, as it is stored
    bits: int

    def __post_init__(self) -> None:
        for factor in (self.left, self.right):
            if factor.dtype != FACTOR_DTYPE or factor.dim() != 2 or not 0 < len(factor) == factor.shape[1]:
                raise InputError(f"A transform takes square bf16 factors, not {factor.dtype} {list(factor.shape)}.")
        object.__setattr__(self, "clip", c_float(self.clip).value)
        if not 0 < self.clip <= 1 or self.bits not in ACTIVATION_BITS:
            raise InputError(f"A transform takes a clip in (0, 1] and 8 or 4 bits, not {self.clip:g} and {self.bits}.")

    @property
    def features(self) -> int:
        return len(self.left) * len(self.right)

    def to(self, device: torch.device | str) -> "Transform":
        return Transform(self.left.to(device), self.right.to(device), self.clip, self.bits)


def apply_factors(x: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`x @ torch.kron(left, right).T` for x [..., A * B], in x's dtype."""
    return (left.to(x.dtype) @ (x.unflatten(-1, (len(left), len(right))) @ right.to(x.dtype).T)).flatten(-2)


def is_sorted(table: Tensor) -> bool:
    return bool((table.diff() >= 0).all())


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of N outputs by K inputs in G groups per row, with `w = (q - zeros) * scales`."""

    q: Tensor  # uint8 [N, K]
    zeros: Tensor  # uint8 [N, G]
    scales: Tensor  # floating point [N, G]
    input_order: Tensor | None = None  # int32 [K], the input that each column multiplies; None if they are in order
    transform: Transform | None = None  # with one, the columns multiply its codes, and there is one group
    bits: int = 4  # of each code and zero point
    symmetric: bool = False  # every zero point is the spec's midpoint

    def __post_init__(self) -> None:
        q, zeros, scales = self.q, self.zeros, self.scales
        if q.dtype != torch.uint8 or zeros.dtype != torch.uint8 or not scales.is_floating_point():
            raise InputError(
                "A quantized weight takes uint8 codes and zeros and floating-point scales, "
                f"not {q.dtype}, {zeros.dtype} and {scales.dtype}."
            )
        matrices = q.dim() == scales.dim() == 2 and q.numel() > 0 and scales.numel() > 0
        if not matrices or zeros.shape != scales.shape or len(q) != len(scales) or q.shape[1] % scales.shape[1]:
            raise InputError(
                "A quantized weight takes codes [N, K] and zeros and scales [N, G] with G dividing K, "
                f"not {list(q.shape)}, {list(zeros.shape)} and {list(scales.shape)}."
            )
        if self.transform is not None and (self.transform.features, 1) != (q.shape[1], scales.shape[1]):
            raise InputError(
                f"A transform of {self.transform.features} features takes a weight with as many inputs in one group, "
                f"not {q.shape[1]} in {scales.shape[1]}."
            )

    @property
    def out_features(self) -> int:
        return self.q.shape[0]

    @property
    def in_features(self) -> int:
        return self.q.shape[1]

    @property
    def group_size(self) -> int:
        """Inputs that share a scale; `in_features` for per-channel weights."""
        return self.in_features // self.scales.shape[1]

    @property
    def shape(self) -> Shape:
        return Shape(*self.q.shape)

    @property
    def is_in_order(self) -> bool:
        """Whether each column multiplies the input of its own number, with a table or without."""
        return self.input_order is None or is_sorted(self.input_order)

    @property
    def spec(self) -> WeightSpec:
        is_ordered, input_bits = self.input_order is not None, self.transform.bits if self.transform else None
        return WeightSpec(self.group_size, self.bits, self.symmetric, self.scales.dtype, is_ordered, input_bits)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        order = None if self.input_order is None else self.input_order.to(device)
        transform = None if self.transform is None else self.transform.to(device)
        q, zeros, scales = (tensor.to(device) for tensor in (self.q, self.zeros, self.scales))
        return replace(self, q=q, zeros=zeros, scales=scales, input_order=order, transform=transform)

    def in_groups_of(self, size: int) -> "QuantizedWeight":
        """The same weight, with each group cut into groups of this size."""
        if (count := self.group_size // size) == 1:
            return self
        zeros, scales = (part.repeat_interleave(count, 1) for part in (self.zeros, self.scales))
        return replace(self, zeros=zeros, scales=scales)

    def require_four_bits(self, holder: str) -> None:
        if self.bits != CODE_BITS:
            raise InputError(f"{holder} holds {CODE_BITS}-bit weights, and this layer has {self.bits} bits.")

    def require_no_transform(self, holder: str) -> None:
        if self.transform is not None:
            raise InputError(f"{holder} can't hold the transform of a layer with {self.transform.bits}-bit inputs.")

    def require_plain(self, holder: str) -> None:
        """Refuse what `holder`, a format or layout with no table of inputs or transform, can't hold."""
        self.require_no_transform(holder)
        if self.input_order is not None:
            raise InputError(f"{holder} can't hold activation order, where a group's inputs are not neighbours.")

    def require(self, holder: str, outputs_multiple: int = 1, inputs_multiple: int = 1) -> None:
        """The same, for one that also has 4 bits only."""
        self.require_four_bits(holder)
        self.require_plain(holder)
        self.require_multiples(holder, outputs_multiple, inputs_multiple)

    def require_multiples(self, holder: str, outputs_multiple: int, inputs_multiple: int) -> None:
        sizes = {"outputs": (self.out_features, outputs_multiple), "inputs": (self.in_features, inputs_multiple)}
        for axis, (size, multiple) in sizes.items():
            if size % multiple:
                raise InputError(f"{holder} needs a multiple of {multiple} {axis}, and this layer has {size}.")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense [N, K] weight for the inputs as the layer gets them, computed in fp32 and rounded once."""
        groups = self.q.reshape(self.out_features, -1, self.group_size).float()
        groups.sub_(self.zeros.unsqueeze(-1)).mul_(self.scales.unsqueeze(-1))
        if self.transform is not None:
            groups = apply_factors(groups, self.transform.left.T, self.transform.right.T)
        dense = groups.flatten(1).to(dtype)
        return dense if self.input_order is None else dense[:, self.input_order.argsort()]

    @classmethod
    def random(
        cls,
        out_features: int,
        in_features: int,
        group_size: int,
        device: torch.device | str = "cpu",
        seed: int = 0,
        bits: int = CODE_BITS,
    ) -> "QuantizedWeight":
        """Uniform codes and zeros with fp16 scales, for self-checks and benchmarks."""
        generator = torch.Generator(device).manual_seed(seed)
        groups = (out_features, in_features // group_size)

        def codes(shape: tuple[int, int]) -> Tensor:
            return torch.randint(2**bits, shape, generator=generator, device=device, dtype=torch.uint8)

        scales = torch.rand(groups, generator=generator, device=device) * 0.004 + 0.001
        scales *= 2.0 ** (CODE_BITS - bits)  # the weights are as large at any width
        return cls(codes((out_features, in_features)), codes(groups), scales.half(), bits=bits)
