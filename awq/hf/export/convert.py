"""From one checkpoint format to another, or back to a dense model, one tensor at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from awq.checkpoint.output import Output
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import SideFiles
from awq.errors import CheckpointError, InputError
from awq.formats import COMPRESSED, GEMM, PART_NAMES
from awq.formats.config import QuantConfig
from awq.formats.plain import QuantizedWeight
from awq.hf.carried import is_cache_scale, is_idle_bias
from awq.hf.experts import witness_layer
from awq.hf.export.config_file import source_config
from awq.hf.export.save import Contents, adapt_card, write_checkpoint
from awq.hf.export.target import carried_layers, target_config
from awq.hf.skeleton import build_skeleton, parse_config
from awq.hf.weights import Weights
from awq.ops.cpu_support import trim_heap
from awq.quant.choices import DENSE, W4A16
from awq.quant.spec import scale_dtype
from awq.support.messages import get_logger, listing
from awq.support.progress import progress

logger = get_logger(__name__)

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
        further = ((f"{name}.weight", each.dequantize(model.dtype)) for name, each in carried_layers(weights, settings))
        target = None
        tensors: Tensors = chain(_dense(model, weights), further)
    else:
        output.require_space(size)
        target = target_config(model, weights, settings, format)
        tensors = _repacked(weights, settings, target, model.dtype)
    inputs = {name: layer.inputs for name, layer in weights.layers.items() if target is not None}
    everything = chain(tensors, _carried(source, weights, settings.format.name == format == COMPRESSED.name))
    contents = Contents(source_config(source, model.dtype), target, inputs, everything)
    with output.staged() as folder:
        weight_bytes = write_checkpoint(folder, model, weights.names, contents, side_files)
        adapt_card(folder, contents, weight_bytes)
    return weight_bytes


def settings_to_convert(source: Checkpoint) -> QuantConfig:
    if (settings := source.quant_config()) is None:
        raise CheckpointError(f"{source.name} is not quantized, so there is nothing to convert. Run `awq quantize`.")
    return settings


def _counted(layers: Collection[str]) -> Iterator[str]:
    with progress("Converting", len(layers), "layer") as bar:
        for name in layers:
            yield name
            trim_heap()  # or the holes that each layer leaves add up to more than the model
            bar.update()


def _repacked(weights: Weights, source: QuantConfig, target: QuantConfig, dtype: torch.dtype) -> Tensors:
    """Scales take the format's usual type if that changes none of them."""
    usual = dtype if target.format == COMPRESSED else scale_dtype(dtype)
    fits = all(torch.equal(scales.to(usual).to(scales.dtype), scales) for scales in weights.scales())
    for name in _counted(weights.layers):
        weight = weights.read_layer(name)
        parts = _pack(name, replace(weight, scales=weight.scales.to(usual)) if fits else weight, target, source)
        yield from ((weights.names.disk_key(f"{name}.{part}"), tensor) for part, tensor in parts.items())
    for name, weight in carried_layers(weights, source):
        yield from ((f"{name}.{part}", tensor) for part, tensor in _pack(name, weight, target, source).items())
    for key in (biases := _biases(weights)):
        parts = weights.names.unstacked(key, weights.read(key))
        yield from ((weights.names.disk_key(name), bias.clone()) for name, bias in parts.items())
    yield from _unquantized(weights, {*biases, *([] if target.format == GEMM else _divisors(weights).values())})


def _pack(name: str, weight: QuantizedWeight, target: QuantConfig, source: QuantConfig) -> dict[str, Tensor]:
    if target is not source:  # whose recipe may have patterns, and fits the weight as it is
        spec = target.recipe.of(name)
        order = None if weight.is_in_order and not spec.activation_order else weight.input_order
        weight = replace(weight, symmetric=spec.symmetric, input_order=order)
        weight = weight.in_groups_of(spec.inputs_per_group(weight.in_features))
    try:
        return target.format.pack(weight)
    except InputError as error:
        raise CheckpointError(f"Can't convert {name} without loss: {error} Use another format.") from error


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
    biases = _biases(weights)
    for key in (key for key, module in names.stacked.items() if module in fused and key not in biases):
        stacked = torch.empty_like(names.get_parameter(key), dtype=model.dtype, device="cpu")
        for layer, view in names.unstacked(key, stacked).items():
            view.copy_(dequantized(layer.removesuffix(".weight")))
        yield from names.to_disk({key: stacked}).items()
    transposed = {name for name, module in model.named_modules() if isinstance(module, Conv1D)}
    for name in _counted({**weights.layers, **divisors}):
        if name.rsplit(".", 2)[0] not in fused:
            dense = dequantized(name)
            yield from names.to_disk({f"{name}.weight": dense.T if name in transposed else dense}).items()
    yield from _unquantized(weights, {*divisors.values(), *(f"{layer}.weight" for layer in divisors)})


def _biases(weights: Weights) -> list[str]:
    """The fused biases of quantized experts, which a checkpoint stores beside each of their layers."""
    fused = {name: each for name, each in weights.names.fused.items() if witness_layer(name) in weights.layers}
    return [f"{name}.{key}" for name, stacking in fused.items() for key in stacking.biases]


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


def _carried(source: Checkpoint, weights: Weights, keeps_cache_scales: bool) -> Tensors:
    """Those that belong to no quantized layer."""
    if not keeps_cache_scales and (scales := sorted(filter(is_cache_scale, weights.carried))):
        logger.warning(
            "Leaving out %s: only %s has a place for the scales of a cache.", listing(scales), COMPRESSED.name
        )
    for key, stored in weights.carried.items():
        # A layer that is carried itself may need its bias, whatever that holds.
        is_idle = is_idle_bias(key, source.tensors()) and key.removesuffix("bias") + GEMM.codes not in weights.carried
        is_needless = is_idle or (is_cache_scale(key) and not keeps_cache_scales)
        if key.rpartition(".")[2] not in PART_NAMES and not is_needless:
            yield key, stored.read()
