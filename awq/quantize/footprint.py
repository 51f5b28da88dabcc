"""How much of a checkpoint's weight files each tensor takes, with its entry in their headers. No figure is too low."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from awq.formats.base import Format
from awq.formats.transformed import extra_bytes
from awq.gguf.description import Description
from awq.gguf.writer import padded
from awq.hf.normed_experts import outlasts_quantizing
from awq.hf.stacking import stacking_of
from awq.quant.spec import Shape, WeightSpec
from awq.quantize.solve.rotate.hadamard import factor_sizes

# Beside a tensor's name and shape: its type, two offsets into a file of 5 GB, and a longer spelling of the name.
ENTRY_BYTES = len('"":{"dtype":"BF16","shape":[],"data_offsets":[5000000000,5000000000]},') + 8
FILE_BYTES = 64  # of a header with no entries; the entries of a model with several shards have that much to spare


def layer_bytes(name: str, shape: Shape, format: Format | Description, spec: WeightSpec | None, itemsize: int) -> int:
    """A layer's weight with this spec, or unquantized with `itemsize` bytes a value."""
    if isinstance(format, Description):  # its header is counted whole
        return padded(math.prod(shape) * itemsize if spec is None else spec.nbytes(shape))
    if spec is None:
        return _entry_bytes(f"{name}.weight", shape) + math.prod(shape) * itemsize
    parts = {
        f"{name}.{key}": part for key, part in format.layout(spec, shape).items() if part.required or part.is_usual
    }
    entries = sum(_entry_bytes(key, part.shape or shape) for key, part in parts.items())
    if spec.input_bits:
        return entries + spec.nbytes(shape) + extra_bytes(shape, factor_sizes(shape.inputs) or ())
    return entries + sum(math.prod(p.shape or ()) * (p.dtype or spec.scale_dtype).itemsize for p in parts.values())


def other_bytes(model: nn.Module, units: Collection[str], carried: Mapping[str, Any]) -> int:
    """All of a model's tensors but the weights of the `units`, and the tensors that are `carried` along with them."""
    tensors, seen = dict(carried), set()
    for key, tensor in model.state_dict(keep_vars=True).items():
        holders = (key.rsplit(".", depth)[0] for depth in range(1, key.count(".") + 1))
        module, _, parameter = key.rpartition(".")
        stacking = stacking_of(model.get_submodule(module)) if module in units else None
        if stacking and parameter in stacking.biases:  # each layer of each expert has an entry of its own
            for name, view in stacking.views(parameter, tensor).items():
                tensors |= {f"{module}.{index}.{name}": bias for index, bias in enumerate(view)}
        elif id(tensor) not in seen and (outlasts_quantizing(key) or not any(name in units for name in holders)):
            tensors[key] = tensor
        seen.add(id(tensor))
    return FILE_BYTES + sum(_entry_bytes(key, tensor.shape) + tensor.nbytes for key, tensor in tensors.items())


def _entry_bytes(name: str, shape: Sequence[int]) -> int:
    return ENTRY_BYTES + len(name) + len(",".join(map(str, shape)))
