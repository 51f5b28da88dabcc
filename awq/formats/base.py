"""What a checkpoint format is: how it stores one layer, and how config.json describes it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.quant.packing import CODES_PER_WORD
from awq.quant.spec import Recipe, Shape, WeightSpec

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INDEX_TYPES = (torch.int32, torch.int64)


class Part(NamedTuple):
    """One stored tensor of a layer."""

    shape: tuple[int, ...] | None  # None: the layer's size leaves it open, and `Format.check_shapes` checks it
    dtype: torch.dtype | None  # None: any floating-point type
    required: bool = True
    is_usual: bool = False  # it is written even where it isn't required

    def misfit(self, shape: Sequence[int], dtype: torch.dtype) -> str | None:
        """How a tensor differs from this part, in words that follow its name in a message."""
        if self.shape is not None and tuple(shape) != self.shape:
            return f"in the shape {list(shape)}, where the model needs {list(self.shape)}"
        is_table = len(shape) == 1 and self.dtype in _INDEX_TYPES  # of plain numbers, which tools store in either width
        if dtype not in (FLOATS if self.dtype is None else _INDEX_TYPES if is_table else [self.dtype]):
            return f"as {dtype}, where the model needs {self.dtype or 'floats'}"
        return None


@dataclass(frozen=True)
class Format(ABC):
    """A checkpoint format. A layer's tensors are keyed by the last part of their names."""

    name: ClassVar[str]
    codes: ClassVar[str]  # the name of the tensor that holds the codes
    scales: ClassVar[str]
    group_index: ClassVar[str | None] = None  # the name of the tensor that gives each input's group

    @abstractmethod
    def read_config(self, settings: Mapping[str, Any]) -> Recipe:
        """The recipe in a `quantization_config`, where other tools also keep keys of their own."""

    @abstractmethod
    def write_config(self, recipe: Recipe) -> dict[str, Any]:
        """The `quantization_config`, as the format's own tools, transformers and vLLM spell it."""

    @abstractmethod
    def layout(self, spec: WeightSpec, shape: Shape) -> dict[str, Part]:
        """The tensors that store a layer."""

    @abstractmethod
    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """A layer's tensors. A weight that the format can't hold exactly is refused."""

    @abstractmethod
    def _unpack(self, tensors: Mapping[str, Tensor], spec: WeightSpec, shape: Shape) -> QuantizedWeight:
        """The weight in tensors that fit the layout."""

    def unpack(self, tensors: Mapping[str, Tensor], spec: WeightSpec, shape: Shape | None = None) -> QuantizedWeight:
        """The weight in a layer's tensors, which are checked first. The shape defaults to that of the codes."""
        shape = shape or self.shape_of(tensors)
        if not self.takes(spec, shape):
            raise InputError(f"Its {shape.inputs} inputs don't divide into groups of {spec.group_size}.")
        layout = self.layout(spec, shape)
        if not {name for name, part in layout.items() if part.required} <= tensors.keys() <= layout.keys():
            raise InputError(f"Its tensors are not those of a {self.name} layer.")
        for name, tensor in tensors.items():
            if problem := layout[name].misfit(tensor.shape, tensor.dtype):
                raise InputError(f"It has {name} {problem}.")
        self.check_shapes({name: tensor.shape for name, tensor in tensors.items()}, shape)
        return self._unpack(tensors, spec, shape)

    def takes(self, spec: WeightSpec, shape: Shape) -> bool:
        """Whether a layer of this shape can be stored in the spec's groups."""
        return spec.divides(shape)

    def unpacked_spec(self, spec: WeightSpec, shape: Shape) -> WeightSpec:
        """The groups and bits of what `unpack` gives, since a format may allow more than the plain form does."""
        return spec

    def shape_of(self, tensors: Mapping[str, Tensor]) -> Shape:
        """The shape of the weight in a layer's tensors, for a layer that no model describes."""
        if (codes := tensors.get(self.codes)) is None or codes.dim() != 2 or not codes.numel():
            raise InputError(f"Its tensors are not those of a {self.name} layer, whose {self.codes} is a matrix.")
        return self._shape_of_codes(*codes.shape)

    def check_shapes(self, shapes: Mapping[str, Sequence[int]], shape: Shape) -> None:  # noqa: B027 (Most have none.)
        """Refuse wrong shapes among those that the layout leaves open."""

    def title(self, spec: WeightSpec) -> str:
        """What a model card calls the format."""
        return self.name

    def _input_order(self, index: Tensor, size: int) -> Tensor:
        """The inputs, sorted by the groups that `index` gives them."""
        groups, order = index.sort(stable=True)
        if not (groups == torch.arange(len(index), device=index.device) // size).all():
            count = -(-len(index) // size)
            raise InputError(f"Its {self.group_index} doesn't put {size} inputs in each of {count} groups.")
        return order

    def _shape_of_codes(self, rows: int, columns: int) -> Shape:
        return Shape(rows, columns * CODES_PER_WORD)
