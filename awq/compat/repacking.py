"""The matmul on tensors that their owner keeps in a checkpoint's format, and may change at any time.

Each weight is repacked for the kernels once. The copy lasts as long as the weight's memory, and is checked before
every use: by version counter, and by content too, since writes through `.data` or in inference mode aren't counted.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
from awq.quant.spec import WeightSpec


class _Repacked(NamedTuple):
    stamp: tuple[object, ...]
    digest: Tensor
    weight: w4a16.PackedWeight


# By memory and offset, not by tensor, since a caller may pass a new view of the same weight each time.
_repacked: WeakKeyDictionary[torch.UntypedStorage, dict[int, _Repacked]] = WeakKeyDictionary()


def stored_linear(
    x: Tensor, format: Format, tensors: dict[str, Tensor], group_size: int | None, bias: Tensor | None = None
) -> Tensor:
    """The matmul by qweight, qzeros and scales in the GEMM or GEMV format. Only GEMM's imply their group size."""
    qweight = tensors["qweight"]
    version = None if qweight.is_inference() else qweight._version
    stamp = (format, group_size, version, qweight.stride(), *((t.shape, t.dtype, t.device) for t in tensors.values()))
    views, offset = _repacked.setdefault(qweight.untyped_storage(), {}), int(qweight.storage_offset())
    known = views.get(offset)
    if not known or known.stamp != stamp or (can_wait_for(qweight) and not known.digest.equal(_digest(**tensors))):
        with torch.inference_mode(False), torch.no_grad():  # a later call may need a gradient
            weight = w4a16.pack(_unpack(format, tensors, group_size))
        known = views[offset] = _Repacked(stamp, _digest(**tensors), weight)
    return w4a16.linear(x, known.weight, bias)


def can_wait_for(tensor: Tensor) -> bool:
    """Whether the host may read the tensor's values, which it can't while a CUDA graph is being recorded."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _unpack(format: Format, tensors: dict[str, Tensor], group_size: int | None) -> QuantizedWeight:
    qweight = tensors["qweight"]
    if any(tensor.dim() != 2 or 0 in tensor.shape or tensor.device != qweight.device for tensor in tensors.values()):
        found = ", ".join(f"{name} {list(tensor.shape)} on {tensor.device}" for name, tensor in tensors.items())
        raise InputError(f"A 4-bit weight is three matrices on one device, not {found}.")
    shape = format.shape_of(tensors)
    group_size = shape.inputs // len(tensors["scales"]) if group_size is None else group_size
    if group_size < 1:
        raise InputError(f"The weight's {shape.inputs} inputs don't divide into groups of {group_size}.")
    try:
        return format.unpack(tensors, WeightSpec(group_size), shape)
    except InputError as error:
        raise InputError(f"This is not a {format.name.upper()} weight. {error}") from error


def _digest(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Tensor:
    """The wrapping sum of each row of the large tensor, and the bytes of the small ones."""
    parts = (qweight.sum(1, dtype=torch.int32), qzeros, scales.detach())
    return torch.cat([part.contiguous().view(-1).view(torch.uint8) for part in parts])
