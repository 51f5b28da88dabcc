"""Writing a GGUF file one tensor at a time, and its size before that."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from awq.checkpoint.writer import as_bytes
from awq.gguf.description import Description
from awq.gguf.slots import Slot
from awq.quant.blocks import BlockSpec
from awq.quant.choices import GGUF_ALIASES, USUAL_MIX
from awq.quant.spec import Shape, WeightSpec
from awq.support.extras import require

ALIGNMENT = 32  # bytes
DENSE_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def library() -> Any:
    return require("gguf", "GGUF")


def write_gguf(
    path: Path, description: Description, mix: str | None, specs: Mapping[str, WeightSpec], tensors: Iterable[Tensor]
) -> int:
    """`specs` has the quantized layers, and `tensors` come in the order of the slots. Returns the file's size.

    With no `mix`, the file is labelled with the type that most of its weights have.
    """
    with closing(_begun(path, description, mix or _commonest(description, specs), specs)) as writer:
        for tensor in chain(description.constants.values(), tensors):
            writer.write_tensor_data(np.frombuffer(as_bytes(tensor), np.uint8))
    return path.stat().st_size


def overhead_bytes(description: Description) -> int:
    """The size of all of the file but its slots' values."""
    with TemporaryDirectory() as folder:
        _begun(path := Path(folder, "header"), description, USUAL_MIX, {}).close()
        return padded(path.stat().st_size) + sum(padded(tensor.nbytes) for tensor in description.constants.values())


def dense_bytes(slot: Slot) -> int:
    return padded(math.prod(slot.shape) * slot.dtype.itemsize)


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _begun(path: Path, description: Description, mix: str, specs: Mapping[str, WeightSpec]) -> Any:
    """A writer that has written the header."""
    gguf = library()
    writer, kinds = gguf.GGUFWriter(path, description.architecture), gguf.GGUFValueType
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in description.metadata.items():
        writer.add_key_value(key, value, kinds.UINT32 if type(value) is int else kinds.get_type(value))
    entries = [(name, tuple(each.shape), "F32", each.nbytes) for name, each in description.constants.items()]
    for slot in description.slots:
        rows = Shape(math.prod(slot.shape[:-1]), slot.shape[-1])
        if spec := _spec_of(slot, specs):
            entries.append((slot.name, slot.shape, spec.name, spec.nbytes(rows)))
        else:
            entries.append((slot.name, slot.shape, DENSE_TYPES[slot.dtype], math.prod(rows) * slot.dtype.itemsize))
    for name, shape, kind, size in entries:  # any type but uint8 says that the shape counts weights, not bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def _spec_of(slot: Slot, specs: Mapping[str, WeightSpec]) -> BlockSpec | None:
    spec = specs.get(slot.layers[0]) if slot.layers else None
    return spec if isinstance(spec, BlockSpec) else None


def _commonest(description: Description, specs: Mapping[str, WeightSpec]) -> str:
    weights: Counter[str] = Counter()
    for slot in description.slots:
        if spec := _spec_of(slot, specs):
            weights[spec.name] += math.prod(slot.shape)
    ((name, _),) = weights.most_common(1)
    return GGUF_ALIASES.get(name, name)
