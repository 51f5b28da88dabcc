"""The settings with which another format holds a checkpoint's weights exactly, or the reason why it can't."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from transformers import PreTrainedModel

from awq.errors import CheckpointError, InputError
from awq.formats import COMPRESSED, GEMM, PART_NAMES, output_format
from awq.formats.config import QuantConfig
from awq.formats.gptq import NOT_SERVED, is_served
from awq.formats.plain import QuantizedWeight
from awq.hf.ends import find_ends
from awq.hf.weights import Weights
from awq.quant.choices import AWQ, COMPRESSED_TENSORS, DENSE, GPTQ, GROUP_SIZES, PER_CHANNEL
from awq.quant.packing import CODE_BITS
from awq.quant.spec import Recipe, Shape, WeightSpec
from awq.support.messages import get_logger

logger = get_logger(__name__)

Form = tuple[WeightSpec, Shape]


def target_config(model: PreTrainedModel, weights: Weights, source: QuantConfig, format: str) -> QuantConfig:
    """For one of `OUTPUT_FORMATS`."""
    if format != AWQ and (name := dividing_activation(weights)):
        raise CheckpointError(
            f"{format} has no place for {name}.scales, by which this model divides an activation. "
            f"Convert it to {AWQ} or {DENSE}, or quantize the original model with --format {format}."
        )
    if format == source.format.name == COMPRESSED.name and (source.recipe.overrides or source.spec.symmetric):
        return source
    if format != COMPRESSED_TENSORS and find_ends(model).embedding in weights.layers:
        raise CheckpointError(
            f"The {format} format holds {f'{CODE_BITS}-bit layers and ' if format == AWQ else ''}a 16-bit embedding, "
            f"and this checkpoint's is quantized. Convert it to {DENSE}, or quantize the original with --head-bits 16."
        )
    forms = {
        name: (source.format.unpacked_spec(weights.specs[name], shape), shape) for name, shape in weights.layers.items()
    }
    ordered, symmetric = set(filter(weights.is_ordered, weights.layers)), True
    for name, weight in carried_layers(weights, source):
        is_per_channel = weight.group_size == weight.in_features != source.spec.group_size
        forms[name] = WeightSpec(PER_CHANNEL if is_per_channel else weight.group_size, weight.bits), weight.shape
        ordered |= set() if weight.is_in_order else {name}
        symmetric &= _is_symmetric(weight)
    if format == AWQ:
        return QuantConfig(GEMM, Recipe(WeightSpec(_shared_group_size(forms))))

    symmetric = symmetric and all(map(_is_symmetric, map(weights.read_layer, weights.layers)))
    specs = {
        name: replace(spec, symmetric=symmetric, activation_order=name in ordered) for name, (spec, _) in forms.items()
    }
    ((usual, _),) = Counter(specs.values()).most_common(1)
    if format == GPTQ and not all(map(is_served, specs.values())):
        logger.warning("%s These weights are otherwise, so the result is for GPTQModel and awq.", NOT_SERVED)
    return QuantConfig(
        source.format
        if format == source.format.name == COMPRESSED.name
        else output_format(usual, format, specs.values()),
        Recipe(usual, (), {name: spec for name, spec in specs.items() if spec != usual}),
    )


def dividing_activation(weights: Weights) -> str | None:
    """The first activation with scales that aren't all 1, for which only the AWQ format has a place."""
    return next((name for name in weights.scaled_activations if not (weights.read(f"{name}.scales") == 1).all()), None)


def carried_layers(weights: Weights, source: QuantConfig) -> Iterator[tuple[str, QuantizedWeight]]:
    """Another tool may have quantized layers that transformers doesn't build. They change format with the rest."""
    layers = defaultdict(list)
    for layer, _, part in (key.rpartition(".") for key in weights.carried):
        if part in PART_NAMES:
            layers[layer].append(part)
    for layer, parts in layers.items():
        tensors = {part: weights.carried[f"{layer}.{part}"].read() for part in parts}
        sizes = {part: tensor.shape for part, tensor in tensors.items()}
        try:
            yield (
                layer,
                source.format.unpack(tensors, source.stored_spec(layer, source.format.shape_of(tensors), sizes)),
            )
        except InputError as error:
            raise CheckpointError(f"Can't convert {layer}: {error}") from error


def _is_symmetric(weight: QuantizedWeight) -> bool:
    return bool((weight.zeros == weight.spec.midpoint).all())


def _shared_group_size(forms: Mapping[str, Form]) -> int:
    """The AWQ format has one size, so larger groups are cut to the smallest."""
    stated = {spec.group_size for spec, _ in forms.values()}
    shared = math.gcd(*(spec.inputs_per_group(shape.inputs) for spec, shape in forms.values()))
    if any(spec.bits != CODE_BITS for spec, _ in forms.values()) or (len(stated) > 1 and shared % min(GROUP_SIZES)):
        raise CheckpointError(
            f"The {AWQ} format holds {CODE_BITS}-bit layers with one group size, and this checkpoint has others. "
            f"Convert it to {COMPRESSED_TENSORS} or {DENSE}, or quantize the original with the default sizes."
        )
    return stated.pop() if len(stated) == 1 else math.gcd(shared, max(GROUP_SIZES))
