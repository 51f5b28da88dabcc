"""A quantized weight in the layout of its device's kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from awq.quant.spec import Shape, WeightSpec

ZERO_MASK = 0xFF  # in every layout, a scale widened to fp32 leaves this byte free for the zero point


class PackedWeight(NamedTuple):
    """What `w4a16.pack` returns and the matmuls take. The layout may change between releases, so it is never stored."""

    words: Tensor  # int32 [words]; or [experts, words] for several weights of one spec and shape
    spec: WeightSpec  # its group size is a number of inputs, never PER_CHANNEL
    shape: Shape

    def flatten(self) -> tuple[Tensor, int, int, int, int]:
        """The arguments in `schema`: a torch op takes only tensors and numbers."""
        return self.words, self.shape.outputs, self.shape.inputs, self.spec.group_size, self.spec.bits


def schema(name: str) -> str:
    """A weight's place in the schema of a torch op."""
    return f"Tensor {name}, int {name}_outputs, int {name}_inputs, int {name}_group_size, int {name}_bits"


def unflatten(words: Tensor, outputs: int, inputs: int, group_size: int, bits: int) -> PackedWeight:
    """The weight inside a torch op, where its scales count as fp32."""
    return PackedWeight(words, kernel_spec(group_size, bits), Shape(outputs, inputs))


@functools.cache
def kernel_spec(group_size: int, bits: int) -> WeightSpec:
    """All that a kernel knows of a spec: every layout widens the scales to fp32, and holds zero points."""
    return WeightSpec(group_size, bits, scale_dtype=torch.float32)
