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
from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.awq import SKIPPED, require_fixed, respelled
from awq.formats.base import Format, Part
from awq.formats.plain import FACTOR_DTYPE, QuantizedWeight, Transform
from awq.formats.settings import module_names, require, word
from awq.quant.choices import PER_CHANNEL, SCHEMES
from awq.quant.packing import pack_rows, unpack_rows, words_for
from awq.quant.spec import Recipe, Shape, WeightSpec

VERSION = 1
INPUT_BITS = {scheme: bits for scheme, bits in SCHEMES.items() if bits}  # by the config's `version`
CODES, ZEROS, SCALES = "weight_codes", "weight_zeros", "weight_scales"
LEFT, RIGHT, CLIP = "transform_left", "transform_right", "transform_clip"

MAX_FACTOR_SIZE = 256  # so a layer has at most 2**16 inputs, and its sums fit int32
MAX_FACTOR_VALUE = 2.0**15  # a model that runs in fp16 needs its factors in fp16


class Transformed(Format):
    name, codes, scales = "transformed", CODES, SCALES

    def read_config(self, settings: Mapping[str, Any]) -> Recipe:
        values = respelled(settings)
        number = values.get("format_version")
        if type(number) is not int or number < 1:
            raise InputError(f"format_version must be a whole number from 1, not {number!r:.80}.")
        if number > VERSION:
            raise InputError(f"format_version is {number!r:.80}, and this awq reads up to {VERSION}. Upgrade awq.")
        require("version", scheme := values.get("version"), *INPUT_BITS)
        require_fixed(values, group_size=PER_CHANNEL)
        return Recipe(WeightSpec(PER_CHANNEL, input_bits=INPUT_BITS[str(word(scheme))]), module_names(values, SKIPPED))

    def write_config(self, recipe: Recipe) -> dict[str, Any]:
        # transformers refuses the version, and the loaders that ignore it stop for want of `bits` and `group_size`.
        own = {"version": recipe.default.scheme, "format_version": VERSION}
        return {"quant_method": "awq", **own, SKIPPED: list(recipe.skipped) or None}

    def layout(self, spec: WeightSpec, shape: Shape) -> dict[str, Part]:
        return {
            CODES: Part((shape.outputs, words_for(shape.inputs)), torch.int32),
            ZEROS: Part((shape.outputs,), torch.uint8),
            SCALES: Part((shape.outputs,), None),
            LEFT: Part(None, FACTOR_DTYPE),
            RIGHT: Part(None, FACTOR_DTYPE),
            CLIP: Part((1,), torch.float32),
        }

    def check_shapes(self, shapes: Mapping[str, Sequence[int]], shape: Shape) -> None:
        for name in (LEFT, RIGHT):
            factor = list(shapes[name])
            if len(factor) != 2 or not 0 < factor[0] == factor[1] <= MAX_FACTOR_SIZE:
                raise InputError(f"Its {name} is {factor}, and must be a square of 1 to {MAX_FACTOR_SIZE} rows.")
        if (rows := shapes[LEFT][0]) * (columns := shapes[RIGHT][0]) != shape.inputs:
            raise InputError(f"Its {LEFT} and {RIGHT} take {rows} x {columns} inputs, and it has {shape.inputs}.")

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        weight.require_four_bits("The format of W4A8 and W4A4")
        if (transform := weight.transform) is None or weight.input_order is not None:
            raise InputError("The format of W4A8 and W4A4 holds only layers with a transform, and inputs in order.")
        factors = {LEFT: transform.left, RIGHT: transform.right}
        self.check_shapes({name: factor.shape for name, factor in factors.items()}, weight.shape)
        return {
            CODES: pack_rows(weight.q, words_for(weight.in_features)),
            ZEROS: weight.zeros.flatten().contiguous(),
            SCALES: weight.scales.flatten().contiguous(),
            # Copies: layers share transforms, and safetensors refuses tensors that share memory.
            **{name: factor.clone(memory_format=torch.contiguous_format) for name, factor in factors.items()},
            CLIP: weight.q.new_full((1,), transform.clip, dtype=torch.float32),
        }

    def _unpack(self, tensors: Mapping[str, Tensor], spec: WeightSpec, shape: Shape) -> QuantizedWeight:
        assert spec.input_bits is not None
        for name in (LEFT, RIGHT):
            if not tensors[name].abs().max() <= MAX_FACTOR_VALUE:
                raise InputError(f"Its {name} has NaN, or values beyond {MAX_FACTOR_VALUE:,.0f} in magnitude.")
        if not 0 < (clip := tensors[CLIP].item()) <= 1:
            raise InputError(f"Its {CLIP} is {clip:g}, and must be above 0 and at most 1.")
        if tensors[ZEROS].max() > spec.max_code:
            raise InputError(f"Its {ZEROS} has values above {spec.max_code}.")
        q = unpack_rows(tensors[CODES], shape.inputs)
        transform = Transform(tensors[LEFT], tensors[RIGHT], clip, spec.input_bits)
        return QuantizedWeight(q, tensors[ZEROS][:, None], tensors[SCALES][:, None], transform=transform)

    def title(self, spec: WeightSpec) -> str:
        return spec.scheme


def extra_bytes(shape: Shape, factor_sizes: Sequence[int]) -> int:
    """What a layer takes beyond its spec's `nbytes`: the transform, and the idle half of each zero point's byte."""
    factors = sum(size**2 for size in factor_sizes) * FACTOR_DTYPE.itemsize
    return factors + torch.float32.itemsize + shape.outputs // 2
