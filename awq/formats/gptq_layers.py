"""GPTQ's tensors, which AutoRound also writes. For K inputs, N outputs, G groups and B bits:

qweight  int32 [K*B/32, N]  in sequence down the inputs, with no gaps between words
qzeros   int32 [G, N*B/32]  in sequence along the outputs
scales   float [G, N]
g_idx    int32 [K]          each input's group; some tools leave it out if neighbours form the groups

The last group may be short, and B may be 7. The plain form then has smaller groups or 8 bits, and the same values.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.base import Format, Part
from awq.formats.gptq_words import Offset, Packing
from awq.formats.plain import QuantizedWeight, is_sorted
from awq.quant.choices import BITS, PER_CHANNEL
from awq.quant.packing import PLANE_RUN, words_for
from awq.quant.spec import Shape, WeightSpec

STORED_BITS = (2, 3, 4, 5, 6, 7, 8)
ZEROS, GROUP_INDEX = "qzeros", "g_idx"


@dataclass(frozen=True)
class GptqLayers(Format):
    """`stored` has a checkpoint's own settings, to be written again. It is empty for a new checkpoint."""

    codes, scales, group_index = "qweight", "scales", GROUP_INDEX

    packing: Packing = field(default_factory=Packing)
    writes_index: bool = True
    stored: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def takes(self, spec: WeightSpec, shape: Shape) -> bool:
        return True

    def unpacked_spec(self, spec: WeightSpec, shape: Shape) -> WeightSpec:
        size = spec.group_size if spec.divides(shape) else math.gcd(_group_size(spec, shape), shape.inputs)
        is_whole_row = size == shape.inputs != spec.group_size
        bits = min(width for width in BITS if width >= spec.bits)
        symmetric = spec.symmetric and bits == spec.bits
        return replace(spec, group_size=PER_CHANNEL if is_whole_row else size, bits=bits, symmetric=symmetric)

    def layout(self, spec: WeightSpec, shape: Shape) -> dict[str, Part]:
        (outputs, inputs), groups = shape, -(-shape.inputs // _group_size(spec, shape))
        is_ordered = spec.activation_order and groups > 1
        return {
            self.codes: Part((words_for(inputs, spec.bits), outputs), torch.int32),
            ZEROS: Part((groups, words_for(outputs, spec.bits)), torch.int32),
            self.scales: Part((groups, outputs), None),
            GROUP_INDEX: Part((inputs,), torch.int32, required=is_ordered, is_usual=self.writes_index),
        }

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        weight.require_no_transform(self.name)
        q, bits, packing = weight.q, weight.bits, self.packing
        if not self.stored or packing.has_planes(bits):
            weight.require_multiples(f"At {bits} bits, {self.name}", packing.multiple(bits), packing.multiple(bits))
        if not self.stored and packing.offset is not Offset.NONE and not weight.zeros.all():
            raise InputError("This weight has a zero point of 0, which tools misread in GPTQ's first version.")
        places = torch.arange(weight.in_features, device=q.device)
        if weight.input_order is not None:
            places = weight.input_order.argsort()
            q = q[:, places]
        tensors = {
            self.codes: packing.pack(q, bits).T.contiguous(),
            ZEROS: packing.pack_zeros(weight.zeros.T, bits).contiguous(),
            self.scales: weight.scales.T.contiguous(),
        }
        if self.writes_index or not weight.is_in_order:
            tensors[GROUP_INDEX] = (places // weight.group_size).int()
        return tensors

    def _unpack(self, tensors: Mapping[str, Tensor], spec: WeightSpec, shape: Shape) -> QuantizedWeight:
        if self.packing.has_planes(spec.bits) and any(size % PLANE_RUN for size in shape):
            raise InputError(f"Planes hold runs of {PLANE_RUN} codes, and its shape is {list(shape)}.")
        q = self.packing.unpack(tensors[self.codes].T, shape.inputs, spec.bits)
        zeros = self.packing.unpack_zeros(tensors[ZEROS], shape.outputs, spec.bits).T.contiguous()
        scales, size, order = tensors[self.scales].T.contiguous(), _group_size(spec, shape), None
        if spec.symmetric:
            self._check_offset(zeros, spec)
        if (index := tensors.get(GROUP_INDEX)) is not None:
            order = self._input_order(index, size)
            q, order = (q, None) if is_sorted(index) else (q[:, order], order.int())
        held = self.unpacked_spec(spec, shape)
        # Hand-written configs of asymmetric models may say `sym`, so the stored zero points decide.
        symmetric = held.symmetric and bool((zeros == held.midpoint).all())
        if not spec.divides(shape):
            groups = torch.arange(0, shape.inputs, held.inputs_per_group(shape.inputs), device=q.device) // size
            zeros, scales = zeros[:, groups], scales[:, groups]
        return QuantizedWeight(q, zeros, scales, order, bits=held.bits, symmetric=symmetric)

    def shape_of(self, tensors: Mapping[str, Tensor]) -> Shape:
        codes, zeros = (tensors.get(name) for name in (self.codes, ZEROS))
        if codes is None or zeros is None or {codes.dim(), zeros.dim()} != {2} or not codes.numel() * zeros.numel():
            raise InputError(f"Its tensors are not those of a {self.name} layer, whose codes and zeros are matrices.")
        words, outputs = codes.shape
        index = tensors.get(GROUP_INDEX)
        inputs = words * outputs // zeros.shape[1] if index is None else index.numel()
        return Shape(outputs, max(inputs, 1))

    def _check_offset(self, zeros: Tensor, spec: WeightSpec) -> None:
        """A symmetric layer shows if its config names the wrong convention."""
        has_offset = self.packing.offset is not Offset.NONE
        if (zeros == spec.midpoint + (1 if has_offset else -1)).all():
            stated, found = ("with", "without") if has_offset else ("without", "with")
            raise InputError(
                f"Its zero points are stored {found} an offset of 1, and the config names a format {stated} one. "
                "Correct its checkpoint_format or packing_format."
            )


def _group_size(spec: WeightSpec, shape: Shape) -> int:
    return min(spec.inputs_per_group(shape.inputs), shape.inputs)
