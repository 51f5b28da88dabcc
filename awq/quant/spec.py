"""How a weight is quantized, and which of a model's layers are quantized that way."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from awq.quant.choices import PER_CHANNEL, W4A16


class Shape(NamedTuple):
    """The size of a linear layer's weight, [N, K]."""

    outputs: int
    inputs: int


@dataclass(frozen=True)
class WeightSpec:
    """How a weight is quantized: `w = (code - zero) * scale`, with a zero and a scale for each group of inputs."""

    group_size: int  # or PER_CHANNEL
    bits: int = 4
    symmetric: bool = False  # every zero point is `midpoint`, so none need be stored
    scale_dtype: torch.dtype = torch.float16  # no config states it: a stored weight has that of its tensors
    activation_order: bool = False  # a table says which inputs form a group; otherwise neighbours do
    input_bits: int | None = None  # the layer transforms its inputs, and rounds them to so many bits

    @property
    def max_code(self) -> int:
        return 2**self.bits - 1

    @property
    def midpoint(self) -> int:
        return 2 ** (self.bits - 1)

    @property
    def scheme(self) -> str:
        """As `--scheme` names it. W4A16 stands for weights of any width with whole activations."""
        return f"w{self.bits}a{self.input_bits}" if self.input_bits else W4A16

    def inputs_per_group(self, inputs: int) -> int:
        return inputs if self.group_size == PER_CHANNEL else self.group_size

    def groups(self, inputs: int) -> int:
        """The number of groups in each row of a weight."""
        return inputs // self.inputs_per_group(inputs)

    def divides(self, shape: Shape) -> bool:
        """Whether a weight of this shape has whole groups."""
        return shape.inputs % self.inputs_per_group(shape.inputs) == 0

    def nbytes(self, shape: Shape) -> int:
        """The size of a weight's codes, zero points and scales, packed without padding."""
        weights, groups = shape.outputs * shape.inputs, shape.outputs * self.groups(shape.inputs)
        return (weights + (0 if self.symmetric else groups)) * self.bits // 8 + groups * self.scale_dtype.itemsize


@dataclass(frozen=True)
class Recipe:
    """The spec of each of a model's layers."""

    default: WeightSpec
    skipped: tuple[str, ...] = ()  # patterns, as `is_named_by` reads them
    # Layers with a spec of their own, by full name. A stored config may also list patterns or classes, as other tools
    # match them. Those are kept to be written again, and never matched here.
    overrides: Mapping[str, WeightSpec] = field(default_factory=dict)

    def spec(self, layer: str) -> WeightSpec | None:
        """The spec of the layer with this full name, or None if it stays unquantized."""
        is_skipped = any(is_named_by(layer, pattern) for pattern in self.skipped)
        return None if is_skipped else self.of(layer)

    def of(self, layer: str) -> WeightSpec:
        """The spec of a layer that is known to be quantized."""
        return self.overrides.get(layer, self.default)


def is_named_by(name: str, pattern: str) -> bool:
    """Patterns match whole parts of a name: `layers.1` is not in `layers.10`, nor `gate` in `gate_proj`."""
    return f".{pattern.strip('.')}." in f".{name}." and bool(name)


def scale_dtype(model: torch.dtype) -> torch.dtype:
    """The 16-bit type for a model's scales. It is the model's own if it can be, since vLLM casts any other to that."""
    return model if model is torch.bfloat16 else torch.float16
