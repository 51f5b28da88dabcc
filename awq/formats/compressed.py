"""The `pack-quantized` format of compressed-tensors. For K inputs, N outputs, G groups and B bits:

weight_packed      int32 [N, K*B/32]  in sequence, with no gaps between words
weight_zero_point  int32 [N*B/32, G]  in sequence down the outputs; absent when symmetric
weight_scale       float [N, G]
weight_shape       int64 [2]          N and K, since both are padded to whole words
weight_g_idx       int32 [K]          each input's group; only with activation order

It describes its codes and zero points as signed and stores them plus 2^(B-1), which makes them the plain form's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.base import Format, Part
from awq.formats.plain import QuantizedWeight
from awq.formats.settings import group_size, module_names, require, section, word
from awq.quant.choices import BITS, PER_CHANNEL
from awq.quant.packing import CODE_BITS, pack_rows, unpack_rows, words_for
from awq.quant.spec import Recipe, Shape, WeightSpec

ZEROS = "weight_zero_point"
GROUP_INDEX = "weight_g_idx"
SHAPE = "weight_shape"
LINEAR, EMBEDDING = "Linear", "Embedding"  # as targets, these stand for every module of the class
OWN_GROUP = "awq_"  # starts the groups' names at other widths, which tells awq's hook in transformers to load them
_PACKED = "pack-quantized"
_CACHE = "kv_cache_scheme"


@dataclass(frozen=True)
class Compressed(Format):
    name, codes, scales, group_index = "compressed-tensors", "weight_packed", "weight_scale", GROUP_INDEX

    # How other programs may round the cache, with scales that awq only carries. No weight depends on it.
    cache_scheme: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def stated_by(cls, settings: Mapping[str, Any]) -> "Compressed":
        return cls(section(settings.get(_CACHE) or {}, _CACHE))

    def read_config(self, settings: Mapping[str, Any]) -> Recipe:
        require("transform_config", settings.get("transform_config") or None, None)
        sparsity = section(settings.get("sparsity_config") or {}, "sparsity_config")
        require("the format of sparsity_config", sparsity.get("format", "dense"), "dense")
        groups = section(settings.get("config_groups"), "config_groups")
        schemes = [section(group, f"config_groups.{name}") for name, group in groups.items()]
        specs = [(_read_scheme(scheme, settings), module_names(scheme, "targets")) for scheme in schemes]
        if not specs:
            raise InputError("config_groups is empty, so no layer has a scheme.")
        default = next((spec for spec, targets in specs if LINEAR in targets), specs[0][0])
        overrides = {target: spec for spec, targets in specs for target in targets if target != LINEAR}
        return Recipe(default, module_names(settings, "ignore"), overrides if len(specs) > 1 else {})

    def write_config(self, recipe: Recipe) -> dict[str, Any]:
        own: dict[WeightSpec, list[str]] = {}
        for target, spec in recipe.overrides.items():
            own.setdefault(spec, []).append(target)
        groups = [(recipe.default, [LINEAR]), *own.items()]
        prefix = "group_" if recipe.default.bits == CODE_BITS and not own else OWN_GROUP
        return {
            "quant_method": self.name,
            "format": _PACKED,
            "quantization_status": "compressed",
            "config_groups": {f"{prefix}{n}": _write_scheme(*group) for n, group in enumerate(groups)},
            "ignore": list(recipe.skipped),
            **({_CACHE: self.cache_scheme} if self.cache_scheme else {}),
        }

    def layout(self, spec: WeightSpec, shape: Shape) -> dict[str, Part]:
        (outputs, inputs), groups = shape, spec.groups(shape.inputs)
        return {
            self.codes: Part((outputs, words_for(inputs, spec.bits)), torch.int32),
            **({} if spec.symmetric else {ZEROS: Part((words_for(outputs, spec.bits), groups), torch.int32)}),
            self.scales: Part((outputs, groups), None),
            SHAPE: Part((2,), torch.int64),
            GROUP_INDEX: Part((inputs,), torch.int32, required=spec.activation_order),
        }

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        weight.require_no_transform(self.name)
        q, order, bits = weight.q, weight.input_order, weight.bits
        tensors = {self.scales: weight.scales.contiguous(), SHAPE: torch.tensor(q.shape, device=q.device)}
        if order is not None:
            columns = order.argsort()
            q, tensors[GROUP_INDEX] = q[:, columns], (columns // weight.group_size).int()
        if not weight.symmetric:
            tensors[ZEROS] = pack_rows(weight.zeros.T, words_for(weight.out_features, bits), bits).T.contiguous()
        elif not (weight.zeros == weight.spec.midpoint).all():
            raise InputError("This weight has zero points, which the symmetric format can't hold.")
        return {self.codes: pack_rows(q, words_for(weight.in_features, bits), bits), **tensors}

    def _unpack(self, tensors: Mapping[str, Tensor], spec: WeightSpec, shape: Shape) -> QuantizedWeight:
        if (stored := tensors[SHAPE].tolist()) != list(shape):
            raise InputError(f"Its weight_shape is {stored}, and its tensors are those of {list(shape)}.")
        q, scales = unpack_rows(tensors[self.codes], shape.inputs, spec.bits), tensors[self.scales]
        if spec.symmetric:
            zeros = torch.full_like(scales, spec.midpoint, dtype=torch.uint8)
        else:
            zeros = unpack_rows(tensors[ZEROS].T, shape.outputs, spec.bits).T.contiguous()
        if GROUP_INDEX not in tensors:
            return QuantizedWeight(q, zeros, scales, bits=spec.bits, symmetric=spec.symmetric)
        order = self._input_order(tensors[GROUP_INDEX], spec.inputs_per_group(shape.inputs))
        return QuantizedWeight(q[:, order], zeros, scales, order.int(), bits=spec.bits, symmetric=spec.symmetric)

    def shape_of(self, tensors: Mapping[str, Tensor]) -> Shape:
        if (
            (stored := tensors.get(SHAPE)) is None
            or stored.shape != (2,)
            or stored.is_floating_point()
            or stored.min() < 1
        ):
            raise InputError(f"Its tensors are not those of a {self.name} layer, whose {SHAPE} is two sizes.")
        return Shape(*stored.tolist())

    def title(self, spec: WeightSpec) -> str:
        return f"{self.name}, symmetric" if spec.symmetric else self.name


def _read_scheme(scheme: Mapping[str, Any], settings: Mapping[str, Any]) -> WeightSpec:
    """The spec of one of `config_groups`. The defaults are those of compressed-tensors."""
    require("format", scheme.get("format") or settings.get("format"), _PACKED)
    for key in ("input_activations", "output_activations"):
        require(key, scheme.get(key), None)
    weights = {key: value for key, value in section(scheme.get("weights"), "weights").items() if value is not None}
    require("num_bits", bits := weights.get("num_bits", 8), *BITS)
    require("type", weights.get("type", "int"), "int")
    require("symmetric", symmetric := weights.get("symmetric", True), True, False)
    require("actorder", order := weights.get("actorder", False), False, True, "group", "dynamic", "weight", "static")
    size = weights.get("group_size")
    inferred = "tensor" if size is None else "channel" if group_size(size) == PER_CHANNEL else "group"
    require("strategy", strategy := weights.get("strategy", inferred), "group", "channel")
    return WeightSpec(
        PER_CHANNEL if word(strategy) == "channel" else group_size(size),
        int(bits),
        symmetric=bool(symmetric),
        activation_order=word(order) in (True, "group", "dynamic"),  # the others change only how it was rounded
    )


def _write_scheme(spec: WeightSpec, targets: list[str]) -> dict[str, Any]:
    per_channel = spec.group_size == PER_CHANNEL
    weights = {
        "num_bits": spec.bits,
        "type": "int",
        "symmetric": spec.symmetric,
        "strategy": "channel" if per_channel else "group",
        "group_size": None if per_channel else spec.group_size,
        "dynamic": False,
        **({"actorder": "group"} if spec.activation_order else {}),
    }
    return {"targets": targets, "format": _PACKED, "weights": weights, "input_activations": None}
