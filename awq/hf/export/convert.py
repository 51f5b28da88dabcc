"""From one checkpoint format to another, or back to a dense model, one tensor at a time."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from awq.checkpoint.output import Output
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import SideFiles
from awq.errors import CheckpointError, InputError
from awq.formats import COMPRESSED, GEMM, PART_NAMES, output_format
from awq.formats.base import Format
from awq.formats.config import QuantConfig
from awq.formats.plain import QuantizedWeight
from awq.hf.experts import FUSED_LAYERS, witness_layer
from awq.hf.export.config_file import source_config
from awq.hf.export.save import Contents, adapt_card, write_checkpoint
from awq.hf.skeleton import build_skeleton, parse_config
from awq.hf.weights import Weights
from awq.ops.cpu_support import trim_heap
from awq.quant.choices import AWQ, DENSE, W4A16
from awq.quant.packing import CODE_BITS
from awq.quant.spec import Recipe, WeightSpec, scale_dtype
from awq.support.progress import progress

Tensors = Iterator[tuple[str, Tensor]]


def convert(source: Checkpoint, output: Output, format: str) -> int:
    """`format` is one of `OUTPUT_FORMATS`, or `DENSE`. Returns the size of the weights' files."""
    settings = settings_to_convert(source)
    if settings.spec.input_bits and format != DENSE:
        raise CheckpointError(
            f"{source.name} is {settings.spec.scheme}: its weights are for transformed inputs, and {format} can't "
            f"hold the transforms. Convert it to {DENSE}, or quantize the original model with --scheme {W4A16}."
        )
    if output.folder == source.folder.resolve():
        raise InputError(f"{output.name} is the model that is being converted. Give a new folder.")
    parse_config(source)  # an unknown model is refused before its weights are fetched
    model = build_skeleton(source, source.stored_dtype())
    weights = Weights(source, model)

    side_files = SideFiles(source, [output.folder])
    sizes = weights.sizes()
    size = sum(sizes.values()) + weights.carried_bytes + side_files.size

    if format == DENSE:
        codes = sum(layer.outputs * layer.inputs for layer in weights.layers.values())
        packed = sum(sizes[name] for name in weights.layers)
        output.require_space(size - packed + codes * model.dtype.itemsize)
        target, tensors = None, _dense(model, weights)
    else:
        output.require_space(size)
        target = _target(weights, settings, output_format(settings.spec, format))
        tensors = _repacked(weights, target, scale_dtype(model.dtype) if target.format == GEMM else model.dtype)
    inputs = {name: layer.inputs for name, layer in weights.layers.items() if target is not None}
    everything = chain(tensors, _carried(weights, settings, target, model.dtype))
    contents = Contents(source_config(source, model.dtype), target, inputs, everything)
    with output.staged() as folder:
        weight_bytes = write_checkpoint(folder, model, weights.names, contents, side_files)
        adapt_card(folder, contents, weight_bytes)
    return weight_bytes


def settings_to_convert(source: Checkpoint) -> QuantConfig:
    if (settings := source.quant_config()) is None:
        raise CheckpointError(f"{source.name} is not quantized, so there is nothing to convert. Run `awq quantize`.")
    return settings


def dividing_activation(weights: Weights) -> str | None:
    """The first activation with scales that aren't all 1, for which only the AWQ format has a place."""
    return next((name for name in weights.scaled_activations if not (weights.read(f"{name}.scales") == 1).all()), None)


def _counted(layers: Collection[str]) -> Iterator[str]:
    with progress("Converting", len(layers), "layer") as bar:
        for name in layers:
            yield name
            trim_heap()  # or the holes that each layer leaves add up to more than the model
            bar.update()


def _target(weights: Weights, source: QuantConfig, format: Format) -> QuantConfig:
    """The settings that hold these weights exactly. Each look at the layers ends at the first that decides it."""
    if format == GEMM:
        if source.recipe.overrides or source.spec.bits != CODE_BITS:
            raise CheckpointError(
                f"The {AWQ} format holds {CODE_BITS}-bit layers with one group size and a 16-bit embedding, and this "
                f"checkpoint has others. Convert it to {DENSE}, or quantize the original with the default sizes."
            )
        return QuantConfig(GEMM, Recipe(WeightSpec(source.spec.group_size)))
    if name := dividing_activation(weights):
        raise CheckpointError(
            f"{COMPRESSED.name} has no place for {name}.scales, by which this model divides an activation. "
            f"Convert it to awq or {DENSE}, or quantize the original model with --format {COMPRESSED.name}."
        )
    if source.recipe.overrides:
        return source
    is_symmetric = source.spec.symmetric or all(
        (weights.read_layer(name).zeros == source.spec.midpoint).all() for name in weights.layers
    )
    return QuantConfig(COMPRESSED, source.recipe).with_spec(symmetric=is_symmetric)


def _repacked(weights: Weights, target: QuantConfig, usual: torch.dtype) -> Tensors:
    """Scales take the format's `usual` type if that changes none of them."""
    fits = all(torch.equal(scales.to(usual).to(scales.dtype), scales) for scales in weights.scales())
    for name in _counted(weights.layers):
        weight = weights.read_layer(name)
        if target.format == GEMM and weight.is_in_order:
            weight = dataclasses.replace(weight, input_order=None)
        try:
            parts = _pack(dataclasses.replace(weight, scales=weight.scales.to(usual)) if fits else weight, target)
        except InputError as error:
            raise CheckpointError(f"Can't convert {name} without loss: {error} Use another format.") from error
        yield from ((weights.names.disk_key(f"{name}.{part}"), tensor) for part, tensor in parts.items())
    yield from _unquantized(weights, [] if target.format == GEMM else _divisors(weights).values())


def _pack(weight: QuantizedWeight, target: QuantConfig) -> dict[str, Tensor]:
    symmetric = weight.symmetric if target.recipe.overrides else target.spec.symmetric
    return target.format.pack(dataclasses.replace(weight, symmetric=symmetric))


def _dense(model: PreTrainedModel, weights: Weights) -> Tensors:
    names = weights.names
    divisors = _divisors(weights)

    def dequantized(name: str) -> Tensor:
        is_packed = name in weights.layers
        dense = weights.read_layer(name).dequantize() if is_packed else weights.read(f"{name}.weight").float()
        if name in divisors:
            dense /= weights.read(divisors[name])
        if not (dense := dense.to(model.dtype)).isfinite().all():
            raise CheckpointError(f"The weights of {name} overflow {model.dtype}. The checkpoint is damaged.")
        return dense

    fused = [] if names.splits_experts else [name for name in names.fused if witness_layer(name) in weights.layers]
    for key in (f"{module}.{parameter}" for module in fused for parameter in FUSED_LAYERS):
        experts = [[dequantized(layer.removesuffix(".weight")) for layer in each] for each in names.expert_weights(key)]
        yield from names.to_disk({key: torch.stack([torch.cat(layers) for layers in experts])}).items()
    transposed = {name for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name in _counted({**weights.layers, **divisors}):
        if name.rsplit(".", 2)[0] not in fused:
            dense = dequantized(name)
            yield from names.to_disk({f"{name}.weight": dense.T if name in transposed else dense}).items()
    yield from _unquantized(weights, {*divisors.values(), *(f"{layer}.weight" for layer in divisors)})


def _divisors(weights: Weights) -> dict[str, str]:
    """The name of the scales for each layer that reads a scaled activation."""
    return {layer: f"{activation}.scales" for activation, layer in weights.scaled_activations.items()}


def _unquantized(weights: Weights, without: Collection[str]) -> Tensors:
    """Tensors that were split from one on disk are joined again."""
    groups, keys = defaultdict(list), weights.keys()
    for key in keys:
        if key not in without:
            conversion = weights.names.conversions.get(key)
            groups[key if conversion is None else conversion.first_target].append(key)
    for group in groups.values():
        yield from weights.names.to_disk({key: weights.read(key) for key in group}).items()


def _carried(weights: Weights, source: QuantConfig, target: QuantConfig | None, dtype: torch.dtype) -> Tensors:
    """Another tool may have quantized layers that transformers doesn't build. They change format with the rest."""
    layers = defaultdict(list)
    for key, stored in weights.carried.items():
        layer, _, part = key.rpartition(".")
        if part in PART_NAMES:
            layers[layer].append(part)
        else:
            yield key, stored.read()
    for layer, parts in layers.items():
        try:
            tensors = {part: weights.carried[f"{layer}.{part}"].read() for part in parts}
            sizes = {part: tensor.shape for part, tensor in tensors.items()}
            weight = source.format.unpack(tensors, source.stored_spec(layer, source.format.shape_of(tensors), sizes))
            converted = {"weight": weight.dequantize(dtype)} if target is None else _pack(weight, target)
        except InputError as error:
            raise CheckpointError(f"Can't convert {layer} without loss: {error} Use another format.") from error
        yield from ((f"{layer}.{part}", tensor) for part, tensor in converted.items())
