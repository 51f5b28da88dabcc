"""awq's own format for W4A8 and W4A4, version 1. For K = A * B inputs and N outputs:

weight_codes     int32 [N, K/8]  in sequence, each row filled out to whole words with zeros
weight_zeros     uint8 [N]
weight_scales    float [N]
transform_left   bf16  [A, A]
transform_right  bf16  [B, B]
transform_clip   fp32  [1]

No name is another format's, so that a loader which ignores the config finds nothing to misread.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.nibbles import Part, pack_rows, unpack_rows, words_for
from awq.formats.plain import FACTOR_DTYPE, MAX_CODE, QuantizedWeight, Transform

CODES, ZEROS, SCALES = "weight_codes", "weight_zeros", "weight_scales"
LEFT, RIGHT, CLIP = "transform_left", "transform_right", "transform_clip"

MAX_FACTOR_SIZE = 256  # so a layer has at most 2**16 inputs, and its sums fit int32
MAX_FACTOR_VALUE = 2.0**15  # a model that runs in fp16 needs its factors in fp16


def layout(out_features: int, in_features: int, group_size: int) -> dict[str, Part]:
    return {
        CODES: Part((out_features, words_for(in_features)), torch.int32),
        ZEROS: Part((out_features,), torch.uint8),
        SCALES: Part((out_features,), None),
        LEFT: Part(None, FACTOR_DTYPE),
        RIGHT: Part(None, FACTOR_DTYPE),
        CLIP: Part((1,), torch.float32),
    }


def check_shapes(shapes: Mapping[str, Sequence[int]], in_features: int) -> None:
    """Those that `layout` leaves open."""
    for name in (LEFT, RIGHT):
        shape = list(shapes[name])
        if len(shape) != 2 or not 0 < shape[0] == shape[1] <= MAX_FACTOR_SIZE:
            raise InputError(f"Its {name} is {shape}, and must be a square of 1 to {MAX_FACTOR_SIZE} rows.")
    if (rows := shapes[LEFT][0]) * (columns := shapes[RIGHT][0]) != in_features:
        raise InputError(f"Its {LEFT} and {RIGHT} take {rows} x {columns} inputs, and it has {in_features}.")


def pack(weight: QuantizedWeight, bits: int) -> dict[str, Tensor]:
    transform = weight.transform
    if transform is None or transform.bits != bits or weight.input_order is not None:
        raise InputError(
            f"The W4A{bits} format holds only layers with a transform to {bits} bits, and inputs in order."
        )
    factors = {LEFT: transform.left, RIGHT: transform.right}
    check_shapes({name: factor.shape for name, factor in factors.items()}, weight.in_features)
    return {
        CODES: pack_rows(weight.q, words_for(weight.in_features)),
        ZEROS: weight.zeros.flatten().contiguous(),
        SCALES: weight.scales.flatten().contiguous(),
        # Copies: layers share transforms, and safetensors refuses tensors that share memory.
        **{name: factor.clone(memory_format=torch.contiguous_format) for name, factor in factors.items()},
        CLIP: weight.q.new_full((1,), transform.clip, dtype=torch.float32),
    }


def unpack(tensors: Mapping[str, Tensor], in_features: int, bits: int) -> QuantizedWeight:
    """The tensors must be as `layout` says."""
    check_shapes({name: tensor.shape for name, tensor in tensors.items()}, in_features)
    for name in (LEFT, RIGHT):
        if not tensors[name].abs().max() <= MAX_FACTOR_VALUE:
            raise InputError(f"Its {name} has NaN, or values beyond {MAX_FACTOR_VALUE:,.0f} in magnitude.")
    if not 0 < (clip := tensors[CLIP].item()) <= 1:
        raise InputError(f"Its {CLIP} is {clip:g}, and must be above 0 and at most 1.")
    if tensors[ZEROS].max() > MAX_CODE:
        raise InputError(f"Its {ZEROS} has values above {MAX_CODE}.")
    q, transform = unpack_rows(tensors[CODES], in_features), Transform(tensors[LEFT], tensors[RIGHT], clip, bits)
    return QuantizedWeight(q, tensors[ZEROS][:, None], tensors[SCALES][:, None], transform=transform)
