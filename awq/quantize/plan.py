"""What to quantize and in which groups, settled from the model's shapes alone."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from awq.errors import InputError
from awq.formats import output_format
from awq.formats.config import QuantConfig
from awq.formats.transformed import extra_bytes
from awq.hf.experts import find_experts, is_router
from awq.hf.export.regroup import stored_config
from awq.hf.tree import is_within
from awq.quant.choices import GROUP_SIZES, PER_CHANNEL, SCHEMES, W4A16
from awq.quant.packing import CODES_PER_WORD
from awq.quant.spec import Recipe, Shape, WeightSpec, is_named_by, scale_dtype
from awq.quantize.options import Options
from awq.quantize.solve.rotate.hadamard import factor_sizes
from awq.quantize.trace.blocks import find_blocks, unsupported

MAX_MISFIT = 0.02  # share of the weights that a group size may skip although a smaller one would take them
ASKED, SHARED, ROUTER = "modules_to_not_convert names it", "several blocks share it", "it is a router"
SERVED_DENSE = "vLLM runs it unquantized"
# vLLM 0.36 builds these without asking the checkpoint: parts of sparse attention's indexers, and hyper-connections.
_SERVED_DENSE = re.compile(
    r"\.(indexer\.(wk|(scorer\.)?weights_proj)|(indexer|compressor)\.(kv|gate)_proj"
    r"|input_mix_weight_(down|up)|block_inject_weight)$"
)


@dataclass(frozen=True)
class Unit:
    """A linear layer, or a group of experts: it is quantized entirely or not at all."""

    layers: dict[str, Shape]  # by their full names
    itemsize: int

    @property
    def weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.layers.values())

    def fits(self, group_size: int) -> bool:
        return all(map(WeightSpec(group_size).divides, self.layers.values()))


@dataclass(frozen=True)
class Plan:
    """What a run will quantize, by full names. Running a block may yet show that one of its `units` must be skipped."""

    config: QuantConfig
    units: dict[str, Unit]
    skipped: dict[str, str]  # modules with a matrix, and why
    fixed: tuple[str, ...]  # modules that must not change at all, not even by a fold
    source_bytes: int

    def inputs(self) -> dict[str, int]:
        return {name: inputs for unit in self.units.values() for name, (_, inputs) in unit.layers.items()}

    def quantized_bytes(self) -> int:
        size = self.source_bytes
        for unit in self.units.values():
            size += sum(map(self._layer_bytes, unit.layers.values())) - unit.weights * unit.itemsize
        return size

    def _layer_bytes(self, shape: Shape) -> int:
        spec = self.config.spec
        return spec.nbytes(shape) + (extra_bytes(shape, factor_sizes(shape.inputs) or ()) if spec.input_bits else 0)


def make_plan(model: PreTrainedModel, options: Options) -> Plan:
    """The plan for a model, which may be a skeleton."""
    input_bits = SCHEMES[options.scheme]
    dtype = torch.float16 if input_bits else scale_dtype(model.dtype)
    recipe = Recipe(WeightSpec(PER_CHANNEL, scale_dtype=dtype, input_bits=input_bits), options.skipped)
    blocks = find_blocks(model)
    units = {name: unit for prefix, block in blocks.items() for name, unit in _units(prefix, block)}
    if not units:
        raise unsupported(model, "its blocks have no linear layers")
    if input_bits and any(map(find_experts, blocks.values())):
        raise InputError(f"{options.scheme} doesn't take a mixture of experts. Use the scheme {W4A16}.")
    _check_patterns(options.skipped, model, units)

    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    skipped, fixed = {}, []
    for prefix, block in blocks.items():
        for name, module in _holders(prefix, block, units):
            own = list(module.parameters(recurse=False))
            if any(uses[id(parameter)] > 1 for parameter in own):
                reason: str | None = SHARED
            elif is_router(block, name.removeprefix(f"{prefix}.")):  # even if a pattern names it, it takes scales
                reason = ROUTER
            else:
                reason = _objection(module, units.get(name), recipe)
            if reason in (SHARED, ASKED):
                fixed.append(name)
            if reason and (name in units or any(parameter.squeeze().dim() > 1 for parameter in own)):
                skipped[name] = reason

    units = {name: unit for name, unit in units.items() if name not in skipped}
    if not units and ASKED in skipped.values():
        raise InputError("modules_to_not_convert leaves no layer to quantize. Name fewer modules.")
    if not units:
        raise nothing_to_quantize(model, skipped)
    size = _group_size(units, PER_CHANNEL if input_bits else options.group_size)
    skipped |= {name: f"groups of {size} don't divide its inputs" for name in units if not units[name].fits(size)}
    plan = Plan(
        QuantConfig(output_format(recipe.default, options.format), recipe).with_spec(group_size=size),
        {name: unit for name, unit in units.items() if name not in skipped},
        skipped,
        tuple(fixed),
        sum(parameter.nbytes for parameter in model.parameters()),
    )
    stored_config(plan.config, plan.inputs())  # which refuses what couldn't be written
    return plan


def nothing_to_quantize(model: nn.Module, skipped: dict[str, str]) -> InputError:
    name, reason = next(iter(skipped.items()))
    return InputError(f"awq can quantize no layer of this {type(model).__name__}. For {name}, {reason}.")


def _units(prefix: str, block: nn.Module) -> Iterator[tuple[str, Unit]]:
    groups = find_experts(block)
    for group in groups:
        layers: dict[str, Shape] = {}
        for index in range(group.count):
            weights = group.weights(block, index)
            layers |= {f"{prefix}.{n}": Shape(*w.shape) for n, w in zip(group.names(index), weights, strict=True)}
        yield f"{prefix}.{group.module}", Unit(layers, weights[0].element_size())
    for name, layer in block.named_modules():
        if isinstance(layer, nn.Linear | Conv1D) and not any(is_within(name, group.module) for group in groups):
            outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
            yield f"{prefix}.{name}", Unit({f"{prefix}.{name}": Shape(outputs, inputs)}, layer.weight.element_size())


def _holders(prefix: str, block: nn.Module, units: dict[str, Unit]) -> Iterator[tuple[str, nn.Module]]:
    """A block's units, and its other modules that have parameters of their own."""
    inside = [name for name in units if is_within(name, prefix)]
    for name, module in block.named_modules(prefix=prefix):
        is_other = list(module.parameters(recurse=False)) and not any(is_within(name, unit) for unit in inside)
        if name in units or is_other:
            yield name, module


def _objection(module: nn.Module, unit: Unit | None, recipe: Recipe) -> str | None:
    if unit is None:
        return f"awq has no 4-bit form of a {type(module).__name__}"
    spec = recipe.default
    if any(recipe.spec(layer) is None for layer in unit.layers):
        return ASKED
    if spec.scheme == W4A16 and any(map(_SERVED_DENSE.search, unit.layers)):
        return SERVED_DENSE
    if any(outputs % CODES_PER_WORD for outputs, _ in unit.layers.values()):
        return f"its outputs aren't a multiple of {CODES_PER_WORD}"
    for _, inputs in unit.layers.values() if spec.input_bits else ():
        if factor_sizes(inputs) is None:
            return f"{spec.scheme} has no transform of {inputs} inputs, which {W4A16} doesn't need"
    return None


def _check_patterns(patterns: tuple[str, ...], model: nn.Module, units: dict[str, Unit]) -> None:
    names = [*dict(model.named_modules()), *(layer for unit in units.values() for layer in unit.layers)]
    for pattern in patterns:
        if not any(is_named_by(name, pattern) for name in names):
            raise InputError(
                f"modules_to_not_convert has {pattern!r}, which names no module. "
                f"Give whole parts of a name, such as those of {next(iter(units))}."
            )


def _group_size(units: dict[str, Unit], requested: int | None) -> int:
    """A size is refused only where another would quantize much more of the model."""
    covered = {size: sum(unit.weights for unit in units.values() if unit.fits(size)) for size in GROUP_SIZES}
    fitting = [size for size in GROUP_SIZES if covered[size] > (1 - MAX_MISFIT) * max(covered.values())]
    if requested == PER_CHANNEL or requested in fitting:
        return requested
    if requested is None and fitting:
        return fitting[0]
    size = requested or min(GROUP_SIZES)
    layers = (layer for unit in units.values() for layer in unit.layers.items())
    name, inputs = next((name, inputs) for name, (_, inputs) in layers if inputs % size)
    choices = "".join(f"{size}, " for size in fitting) + ("or " if fitting else "")
    raise InputError(
        f"The group size {size} doesn't divide the {inputs} inputs of {name}. "
        f"Use a group size of {choices}-1 for per channel."
    )
