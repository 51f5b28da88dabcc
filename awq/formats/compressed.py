"""The `pack-quantized` format of compressed-tensors. For K inputs, N outputs and G groups:

weight_packed      int32 [N, K/8]  in sequence
weight_zero_point  int32 [N/8, G]  in sequence down the outputs; absent when symmetric
weight_scale       float [N, G]
weight_shape       int64 [2]       N and K, since both are padded to whole words
weight_g_idx       int32 [K]       each input's group; only with activation order

It describes its codes and zero points as signed and stores them plus 8, which makes them the plain form's.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.nibbles import Part, pack_rows, unpack_rows, words_for
from awq.formats.plain import QuantizedWeight

SYMMETRIC_ZERO = 8
ZEROS = "weight_zero_point"
GROUP_INDEX = "weight_g_idx"


def layout(out_features: int, in_features: int, group_size: int, symmetric: bool = False) -> dict[str, Part]:
    groups = in_features // group_size
    return {
        "weight_packed": Part((out_features, words_for(in_features)), torch.int32),
        **({} if symmetric else {ZEROS: Part((words_for(out_features), groups), torch.int32)}),
        "weight_scale": Part((out_features, groups), None),
        "weight_shape": Part((2,), torch.int64),
        GROUP_INDEX: Part((in_features,), torch.int32, required=False),
    }


def pack(weight: QuantizedWeight, symmetric: bool = False) -> dict[str, Tensor]:
    weight.require_no_transform("compressed-tensors")
    q, order = weight.q, weight.input_order
    tensors = {"weight_scale": weight.scales.contiguous(), "weight_shape": torch.tensor(q.shape, device=q.device)}
    if order is not None:
        columns = order.argsort()
        q, tensors[GROUP_INDEX] = q[:, columns], (columns // weight.group_size).int()
    if not symmetric:
        tensors[ZEROS] = pack_rows(weight.zeros.T, words_for(weight.out_features)).T.contiguous()
    elif not (weight.zeros == SYMMETRIC_ZERO).all():
        raise InputError("This weight has zero points, which the symmetric format can't hold.")
    return {"weight_packed": pack_rows(q, words_for(weight.in_features)), **tensors}


def unpack(tensors: Mapping[str, Tensor], group_size: int) -> QuantizedWeight:
    """The tensors must be as `layout` says."""
    scales = tensors["weight_scale"]
    outputs, inputs = shape = [len(scales), scales.shape[1] * group_size]
    if (stored := tensors["weight_shape"].tolist()) != shape:
        raise InputError(f"Its weight_shape is {stored}, and its tensors are those of {shape}.")
    q = unpack_rows(tensors["weight_packed"], inputs)
    if ZEROS in tensors:
        zeros = unpack_rows(tensors[ZEROS].T, outputs).T.contiguous()
    else:
        zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
    if GROUP_INDEX not in tensors:
        return QuantizedWeight(q, zeros, scales)
    groups, order = tensors[GROUP_INDEX].sort(stable=True)
    if not (groups == torch.arange(inputs, device=groups.device) // group_size).all():
        raise InputError(f"Its {GROUP_INDEX} doesn't put {group_size} inputs in each of {scales.shape[1]} groups.")
    return QuantizedWeight(q[:, order], zeros, scales, order.int())
