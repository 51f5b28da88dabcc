"""One rank's part of a quantized layer.

vLLM loads the checkpoint's tensors into parameters, and then has them packed. Both forms take turns in one block of
memory. So loading holds no weight twice, and reloading keeps the address that CUDA graphs have captured.

    loaded   | codes             | zeros | scales |
    packed   | words, in the kernels' layout   |
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats import COMPRESSED, GEMM
from awq.formats.base import Format
from awq.formats.compressed import SHAPE
from awq.formats.plain import QuantizedWeight, is_sorted
from awq.ops import w4a16
from awq.ops.w4a16.weight import PackedWeight, kernel_spec
from awq.quant.choices import PER_CHANNEL
from awq.quant.packing import PLANE_RUN, WORD_BITS
from awq.quant.spec import Shape, WeightSpec

Loader = Callable[..., Any]  # of a parameter, the checkpoint's tensor, and whatever says where that goes


class Axes(NamedTuple):
    """Of a stored matrix."""

    outputs: int
    inputs: int  # or their groups
    packed: int | None  # along which a word holds several codes


@dataclass(frozen=True)
class Shard:
    """Making one refuses what the kernels can't run."""

    format: Format
    stored: WeightSpec  # of the whole layer
    parts: tuple[int, ...]  # the outputs of each of the layers that vLLM has joined
    inputs: int
    whole_inputs: int
    rank: int  # among those that divide the inputs
    dtype: torch.dtype  # of the activations

    def __post_init__(self) -> None:
        bits, is_split = self.stored.bits, self.inputs != self.whole_inputs
        if not self.format.takes(self.stored, Shape(self.shape.outputs, self.whole_inputs)):
            raise InputError(f"Groups of {self.stored.group_size} don't divide its inputs.")
        if is_split and self.stored.activation_order:
            raise InputError("Its inputs are split over ranks, and activation order scatters its groups over those.")
        multiple = PLANE_RUN if WORD_BITS % bits else WORD_BITS // bits
        if any(size % multiple for size in (*self.parts, *[self.inputs] * is_split)):
            raise InputError(f"At {bits} bits, each rank's part must have a multiple of {multiple} outputs and inputs.")
        w4a16.require_kernel(self.device, self.dtype, self._held, self.shape)

    @cached_property
    def device(self) -> torch.device:
        """vLLM builds a model with its device as the default."""
        return torch.empty(0).device

    @cached_property
    def shape(self) -> Shape:
        return Shape(sum(self.parts), self.inputs)

    @cached_property
    def spec(self) -> WeightSpec:
        """A group that a rank's inputs start or end in becomes smaller groups with one scale, which loses nothing."""
        if self.inputs == self.whole_inputs or self.stored.group_size == PER_CHANNEL:
            return self.stored
        return replace(self.stored, group_size=math.gcd(self.stored.group_size, self.inputs))

    @property
    def is_transposed(self) -> bool:
        """Whether its matrices are stored as [inputs, outputs]."""
        return self.format != COMPRESSED

    @cached_property
    def axes(self) -> dict[str, Axes]:
        """Of the matrices that store it, by name. The codes come first."""
        outputs, inputs = (1, 0) if self.is_transposed else (0, 1)
        packed = {self.format.codes: outputs if self.format == GEMM else inputs, self.format.scales: None}
        matrices = (name for name, part in self._layout.items() if len(part.shape or ()) == 2)
        return {name: Axes(outputs, inputs, packed.get(name, outputs)) for name in matrices}

    @property
    def unneeded(self) -> dict[str, Loader]:
        """The layer's other tensors, each with a loader that keeps nothing. A table of activation order is needed."""
        loaders = {SHAPE: _drop, self.format.group_index: None if self.stored.activation_order else _drop_in_order}
        return {name: loader for name in self._layout if (loader := loaders.get(name))}

    def allocate(self, *count: int) -> dict[str, Tensor]:
        """The matrices, or `count` of each, in a block with room for their packed form. Any scale fits fp32."""
        shapes = {name: (*count, *(self._layout[name].shape or ())) for name in self.axes}
        ends = [0, *accumulate(map(math.prod, shapes.values()))]
        packed = math.prod(count) * w4a16.packed_size(self.device, self._held, self.shape)
        block = torch.zeros(max(ends[-1], packed), dtype=torch.int32, device=self.device)
        views = (block[start:end] for start, end in pairwise(ends))
        return {
            name: view.view(self._layout[name].dtype or torch.float32).view(shape)
            for (name, shape), view in zip(shapes.items(), views, strict=True)
        }

    def with_own_groups(self, name: str, load: Loader) -> Loader:
        """A loader for scales or zero points, which hands `load` only the groups of this rank's inputs."""
        if self.inputs == self.whole_inputs:
            return load
        first, size = self.rank * self.inputs, self.stored.inputs_per_group(self.whole_inputs)
        groups = [start // size for start in range(first, first + self.inputs, self.spec.inputs_per_group(self.inputs))]

        def load_groups(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
            chosen = torch.tensor(groups, device=loaded_weight.device)
            return load(param, loaded_weight.index_select(self.axes[name].inputs, chosen), *args, **kwargs)

        return load_groups

    def unpack(self, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
        """The weight in the loaded tensors, with scales that the kernels take."""
        stated = {SHAPE: torch.tensor(self.shape, device="cpu")} if self.format == COMPRESSED else {}
        weight = self.format.unpack({**tensors, **stated}, self.spec, self.shape)
        return replace(weight, scales=w4a16.round_scales(weight.scales))

    def packed(self, words: Tensor) -> PackedWeight:
        return PackedWeight(words, self._held, self.shape)

    @cached_property
    def _layout(self) -> dict[str, Any]:
        return self.format.layout(self.spec, self.shape)

    @cached_property
    def _held(self) -> WeightSpec:
        spec = self.format.unpacked_spec(self.spec, self.shape)
        return kernel_spec(spec.inputs_per_group(self.inputs), spec.bits)


def hold(parameters: Iterable[Tensor], words: Tensor) -> None:
    """Make the first of a shard's parameters its packed words, and empty the others. They stay the same objects."""
    codes, *others = parameters
    block = words.new_empty(0).set_(codes.untyped_storage())
    if len(block) >= words.numel():  # offloading, and one way of reloading, give each parameter new memory
        words = block[: words.numel()].view_as(words).copy_(words)
    codes.data = w4a16.cuda.settle(words)
    for other in others:
        other.data = other.data.flatten()[:0]


def _drop(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
    return True


def _drop_in_order(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
    if not is_sorted(loaded_weight):
        raise InputError("The checkpoint has activation order, and its config says that it hasn't. Correct the config.")
    return True
