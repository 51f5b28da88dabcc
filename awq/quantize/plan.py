"""What to quantize and in which groups, settled from the model's shapes alone."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError, InputError
from awq.formats import output_format
from awq.formats.base import Format
from awq.formats.config import QuantConfig
from awq.hf.ends import NO_ENDS, Ends, find_ends
from awq.hf.experts import find_experts, is_router
from awq.hf.export.regroup import stored_config
from awq.hf.tree import is_within, weight_of
from awq.quant.choices import BITS, COMPRESSED_TENSORS, GROUP_SIZES, PER_CHANNEL, SCHEMES, W4A16
from awq.quant.packing import CODE_BITS, CODES_PER_WORD
from awq.quant.spec import Recipe, Shape, WeightSpec, is_named_by, scale_dtype
from awq.quantize.footprint import layer_bytes, other_bytes
from awq.quantize.options import Options
from awq.quantize.solve.rotate.hadamard import factor_sizes
from awq.quantize.trace.blocks import find_blocks, unsupported
from awq.support.sizes import size, size_to_type

MAX_MISFIT = 0.02  # share of the weights that a group size may skip although a smaller one would take them
SERVED_EMBEDDING_BITS = (2, 4, 8)  # vLLM 0.36 takes no code of an embedding to cross from one word to the next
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

    def file_bytes(self, format: Format, spec: WeightSpec | None) -> int:
        """Its size in a checkpoint, with that spec or unquantized."""
        return sum(layer_bytes(name, shape, format, spec, self.itemsize) for name, shape in self.layers.items())


@dataclass(frozen=True)
class Plan:
    """What a run will quantize, by full names. Running a block may yet show that one of its `units` must be skipped.

    With a budget, every unit has its smallest spec until `with_specs` gives it another.
    """

    config: QuantConfig
    units: dict[str, Unit]
    skipped: dict[str, str]  # modules with a matrix, and why
    fixed: tuple[str, ...]  # modules that must not change at all, not even by a fold
    other_bytes: int  # in the weight files, of all but the units
    parameters: int
    ends: Ends = NO_ENDS  # those to quantize; each is a unit too, but for a tied head
    budget: int | None = None  # bytes
    choices: Mapping[str, list[WeightSpec | None]] = field(default_factory=dict)  # by unit; None is unquantized

    @property
    def needs_outline(self) -> bool:
        """Whether anything must be measured on the whole model before the first block is solved."""
        return self.budget is not None or bool(self.ends.stored)

    def spec(self, unit: str) -> WeightSpec:
        return self.config.recipe.overrides.get(next(iter(self.units[unit].layers)), self.config.spec)

    def inputs(self) -> dict[str, int]:
        return {name: inputs for unit in self.units.values() for name, (_, inputs) in unit.layers.items()}

    def unit_bytes(self, unit: str, spec: WeightSpec | None) -> int:
        return self.units[unit].file_bytes(self.config.format, spec)

    def quantized_bytes(self) -> int:
        """The size of the weight files. They may come out a little smaller, and never larger."""
        return self.other_bytes + sum(self.unit_bytes(name, self.spec(name)) for name in self.units)

    def largest_bytes(self) -> int:
        """The same, whichever specs are chosen for a budget."""
        largest = {name: max(specs, key=partial(self.unit_bytes, name)) for name, specs in self.choices.items()}
        return min(self.with_specs(largest).quantized_bytes(), self.budget or sys.maxsize)

    def with_specs(self, specs: Mapping[str, WeightSpec | None]) -> "Plan":
        """The plan with other specs for some units. One that gets None is no longer a unit."""
        kept = {name: spec for name in self.units if (spec := specs.get(name, self.spec(name)))}
        ends = [name for name in self.ends[:2] if name in kept]
        usual = Counter(spec for name, spec in kept.items() if name not in ends).most_common(1)
        default = usual[0][0] if usual else self.config.spec
        own = (name for name in kept if kept[name] != default or name in ends)
        overrides = {layer: kept[name] for name in own for layer in self.units[name].layers}
        embedding, head = (name if name in ends else None for name in self.ends[:2])
        return replace(
            self,
            config=replace(self.config, recipe=replace(self.config.recipe, default=default, overrides=overrides)),
            units={name: self.units[name] for name in kept},
            other_bytes=self.other_bytes + sum(self.unit_bytes(name, None) for name in self.units if name not in kept),
            ends=self.ends if embedding and self.ends.are_tied else Ends(embedding, head, False),
            choices={name: choices for name, choices in self.choices.items() if name in kept},
        )

    def require_fit(self) -> None:
        """Refuse a budget that even this plan exceeds."""
        if self.budget is not None and (least := self.quantized_bytes()) > self.budget:
            per_weight = math.ceil(least * 800 / self.parameters) / 100
            raise InputError(
                f"This model can't be made as small as {size(self.budget)}. "
                f"The smallest size that can be met is {size_to_type(least)}, or {per_weight:g}bpw."
            )


def make_plan(model: PreTrainedModel, options: Options, carried: Mapping[str, Any] | None = None) -> Plan:
    """The plan for a model, which may be a skeleton. Its checkpoint will also hold the `carried` tensors."""
    input_bits = SCHEMES[options.scheme]
    dtype = torch.float16 if input_bits else scale_dtype(model.dtype)
    recipe = Recipe(
        WeightSpec(PER_CHANNEL, options.bits or CODE_BITS, scale_dtype=dtype, input_bits=input_bits), options.skipped
    )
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
    if options.budget and options.group_size is None:
        group_size = PER_CHANNEL  # which fits every unit, until each has its own
    else:
        group_size = _group_size(units, PER_CHANNEL if input_bits else options.group_size)
    misfits = [name for name, unit in units.items() if not unit.fits(group_size)]
    skipped |= dict.fromkeys(misfits, f"groups of {group_size} don't divide its inputs")
    ends = _ends(model, recipe, skipped) if options.quantizes_ends else NO_ENDS
    units = {name: unit for name, unit in units.items() if name not in skipped} | dict(_end_units(model, ends))
    format = output_format(recipe.default, options.format if options.is_standard else COMPRESSED_TENSORS)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    plan = Plan(
        QuantConfig(format, recipe).with_spec(group_size=group_size),
        units,
        skipped,
        tuple(fixed),
        other_bytes(model, units, carried or {}),
        parameters,
        ends,
        options.budget and options.budget.in_bytes(parameters),
    )
    choices = {name: _choices(plan, name, options) for name in units if options.budget or name in ends[:2]}
    smallest = {name: min(specs, key=partial(plan.unit_bytes, name)) for name, specs in choices.items()}
    plan = replace(plan, choices=choices if options.budget else {}).with_specs(smallest)
    plan.require_fit()
    stored_config(plan.config, plan.inputs())  # which refuses what couldn't be written
    return plan


def _choices(plan: Plan, name: str, options: Options) -> list[WeightSpec | None]:
    """The specs that a unit may have."""
    unit, default, is_end = plan.units[name], plan.config.spec, name in plan.ends[:2]
    sizes = [size for size in GROUP_SIZES if unit.fits(size)] or [PER_CHANNEL]
    if not options.budget or options.group_size is not None:
        sizes = [default.group_size] if unit.fits(default.group_size) else sizes[:1]
    # vLLM looks rows up only in such an embedding. It can't load a tied one in any case.
    symmetric = name == plan.ends.embedding and not plan.ends.are_tied
    widths = [options.head_bits] if is_end and options.head_bits else SERVED_EMBEDDING_BITS if symmetric else BITS
    specs = [replace(default, group_size=size, bits=bits, symmetric=symmetric) for bits in widths for size in sizes]
    return [*specs, None] if is_end and not options.head_bits else [*specs]


def _ends(model: PreTrainedModel, recipe: Recipe, skipped: dict[str, str]) -> Ends:
    """The ends that can be quantized. The others are added to `skipped`."""
    names = {module: name for name, module in model.named_modules()}
    both = [names.get(end) for end in (model.get_input_embeddings(), model.get_output_embeddings())]
    plain = find_ends(model)
    reasons = {name: "it does more than look up or multiply" for name in both if name and name not in plain[:2]}
    reasons |= {name: ASKED for name in both if name and recipe.spec(name) is None}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    reasons |= {name: SHARED for name in plain[:2] if name and uses[id(weight_of(model, name))] > 1 + plain.are_tied}
    if plain.are_tied and reasons:
        reasons = {name: reasons.get(name, "it is tied to a module that is skipped") for name in both if name}
    skipped |= reasons
    embedding, head = (None if name in reasons else name for name in plain[:2])
    return Ends(embedding, head, plain.are_tied and not reasons)


def _end_units(model: PreTrainedModel, ends: Ends) -> Iterator[tuple[str, Unit]]:
    for name in ends.stored:
        weight = weight_of(model, name)
        yield name, Unit({name: Shape(*weight.shape)}, weight.element_size())


def require_unquantized(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.is_quantized:
        raise CheckpointError(f"{checkpoint.name} is already quantized. Quantize the original model instead.")
    return checkpoint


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
        return f"awq has no quantized form of a {type(module).__name__}"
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
