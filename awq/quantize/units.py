"""The modules of a model that can be quantized, and why the others can't, from its shapes alone."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from awq.errors import InputError
from awq.hf.ends import Ends, find_ends
from awq.hf.experts import find_experts, is_router
from awq.hf.tree import is_within, weight_of
from awq.quant.spec import Recipe, Shape, WeightSpec, is_named_by
from awq.quantize.trace.blocks import find_blocks, unsupported

ASKED, SHARED, ROUTER = "modules_to_not_convert names it", "several blocks share it", "it is a router"
TABLE = "it is a table to look up in"
_ROW_PARALLEL = {"o_proj", "out_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "fc_out", "w2", "wo"}
MIN_QUANTIZED = 0.5  # share of the blocks' weights


@dataclass(frozen=True)
class Unit:
    """A linear layer, or a group of experts: it is quantized entirely or not at all."""

    layers: dict[str, Shape]  # by their full names
    itemsize: int
    ranks: int = 1  # the tensor-parallel size that its groups must suit

    @property
    def weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.layers.values())

    def fits(self, group_size: int) -> bool:
        shards = (
            shape._replace(inputs=shape.inputs // self.ranks) if is_row_parallel(name) else shape
            for name, shape in self.layers.items()
        )
        return all(map(WeightSpec(group_size).divides, shards))


class Inventory(NamedTuple):
    """A model's modules, by full names."""

    units: dict[str, Unit]
    skipped: dict[str, str]  # modules with a matrix, and why
    fixed: tuple[str, ...]  # modules that must not change at all, not even by a fold


def is_row_parallel(layer: str) -> bool:
    """Whether tensor parallelism splits a layer by its inputs. That is the last of an attention or an MLP."""
    return layer.rpartition(".")[2] in _ROW_PARALLEL


def down_unit(experts: str) -> str:
    """The name of a group of experts' down projections, in a plan that gives them a spec of their own."""
    return f"{experts}.down"


def take_inventory(model: PreTrainedModel, recipe: Recipe, objection: Callable[[Unit], str | None]) -> Inventory:
    """Of the model's blocks. `objection` gives a format's reason to skip a unit."""
    blocks = find_blocks(model)
    units = {name: unit for prefix, block in blocks.items() for name, unit in _units(prefix, block)}
    if not units:
        raise unsupported(model, "its blocks have no linear layers")
    _check_patterns(recipe.skipped, model, units)

    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    skipped, fixed = {}, []
    for prefix, block in blocks.items():
        for name, module in _holders(prefix, block, units):
            own = list(module.parameters(recurse=False))
            if any(uses[id(parameter)] > 1 for parameter in own):
                reason: str | None = SHARED
            elif is_router(block, name.removeprefix(f"{prefix}.")):  # even if a pattern names it, it takes scales
                reason = ROUTER
            elif isinstance(module, nn.Embedding):
                reason = TABLE
            elif name not in units:
                reason = f"awq has no quantized form of a {type(module).__name__}"
            else:
                reason = objection(units[name]) if all(map(recipe.spec, units[name].layers)) else ASKED
            if reason in (SHARED, ASKED):
                fixed.append(name)
            if reason and (name in units or any(parameter.squeeze().dim() > 1 for parameter in own)):
                skipped[name] = reason

    units = {name: unit for name, unit in units.items() if name not in skipped}
    if not units and ASKED in skipped.values():
        raise InputError("modules_to_not_convert leaves no layer to quantize. Name fewer modules.")
    if not units:
        raise nothing_to_quantize(model, skipped)
    return Inventory(units, skipped, tuple(fixed))


def require_worthwhile(
    model: PreTrainedModel, recipe: Recipe, units: Mapping[str, Unit], skipped: Mapping[str, str]
) -> None:
    """Refuse to leave most weights of the blocks unquantized, of those that the user hasn't asked to leave."""
    blocks = find_blocks(model)
    matrices = {
        parameter: name.rpartition(".")[0]
        for prefix, block in blocks.items()
        for name, parameter in block.named_parameters(prefix)
        if parameter.dim() > 1 and recipe.spec(name) and skipped.get(name.rpartition(".")[0]) != ASKED
    }
    inside = (name for name in units if name not in skipped and any(is_within(name, block) for block in blocks))
    total, quantized = sum(matrix.numel() for matrix in matrices), sum(units[name].weights for name in inside)
    left = {matrix: module for matrix, module in matrices.items() if module in skipped}
    causes: Counter[str] = Counter()
    for matrix, module in left.items():
        causes[skipped[module]] += matrix.numel()
    if quantized < MIN_QUANTIZED * total and left:
        name = left[max(left, key=lambda matrix: (causes[skipped[left[matrix]]], matrix.numel()))]
        raise InputError(
            f"{1 - quantized / total:.0%} of the weights in this {type(model).__name__}'s blocks would stay "
            f"unquantized, so it would hardly get smaller. For {name}, {skipped[name]}. A newer transformers or awq "
            f"may take it. To quantize the rest anyway, name what stays: --ignore {name.rpartition('.')[2]}."
        )


def quantizable_ends(model: PreTrainedModel, recipe: Recipe, skipped: dict[str, str]) -> Ends:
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


def end_units(model: PreTrainedModel, ends: Ends) -> Iterator[tuple[str, Unit]]:
    for name in ends.stored:
        weight = weight_of(model, name)
        yield name, Unit({name: Shape(*weight.shape)}, weight.element_size())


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


def _check_patterns(patterns: tuple[str, ...], model: nn.Module, units: dict[str, Unit]) -> None:
    names = [*dict(model.named_modules()), *(layer for unit in units.values() for layer in unit.layers)]
    for pattern in patterns:
        if not any(is_named_by(name, pattern) for name in names):
            raise InputError(
                f"modules_to_not_convert has {pattern!r}, which names no module. "
                f"Give whole parts of a name, such as those of {next(iter(units))}."
            )
