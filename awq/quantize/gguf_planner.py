"""The plan for a GGUF file: a type for each tensor, by one of llama.cpp's mixes or within a budget."""

import math
from collections.abc import Iterator, Mapping

from transformers import PreTrainedModel

from awq.gguf.description import Description
from awq.gguf.mixes import END_TYPES, fitted, mixed_type
from awq.gguf.slots import Slot
from awq.gguf.writer import dense_bytes, overhead_bytes
from awq.hf.ends import NO_ENDS
from awq.quant.blocks import SMALL_BLOCK, TYPES
from awq.quant.spec import Recipe, Shape, WeightSpec
from awq.quantize.options import Options
from awq.quantize.plan import Plan
from awq.quantize.units import ROUTER, Unit, down_unit, end_units, quantizable_ends, take_inventory

MISFIT = f"blocks of {SMALL_BLOCK} don't divide its inputs"


def make_gguf_plan(model: PreTrainedModel, options: Options, description: Description) -> Plan:
    slots = {layer: slot for slot in description.slots for layer in slot.layers}

    def objection(unit: Unit) -> str | None:
        return ROUTER if not unit.layers.keys() <= slots.keys() else None if unit.fits(SMALL_BLOCK) else MISFIT

    def choices(name: str, unit: Unit) -> list[WeightSpec | None]:
        slot, is_end = slots[next(iter(unit.layers))], name in ends[:2]
        if is_end and options.head_bits:
            return [fitted(END_TYPES[options.head_bits], slot)]
        if options.mix:
            return [mixed_type(options.mix, slot, description)]
        fitting = [spec for spec in TYPES.values() if spec.divides(Shape(*slot.shape[-2:]))]
        return [*fitting, None] if is_end else [*fitting]

    recipe = Recipe(TYPES["Q8_0"], options.skipped)
    units, skipped, fixed = take_inventory(model, recipe, objection)
    fits = description.slots[0].shape[-1] % SMALL_BLOCK == 0  # the embedding comes first
    ends = quantizable_ends(model, recipe, skipped) if options.quantizes_ends and fits else NO_ENDS
    units = dict(_split_experts(units, slots)) | dict(end_units(model, ends))
    quantized = {slots[layer].name for unit in units.values() for layer in unit.layers}
    dense = sum(dense_bytes(slot) for slot in description.slots if slot.name not in quantized)
    parameters = sum(math.prod(slot.shape) for slot in description.slots)
    budget = options.budget and options.budget.in_bytes(parameters)
    plan = Plan(
        description, recipe, units, skipped, fixed, overhead_bytes(description) + dense, parameters, ends, budget
    )
    return plan.with_choices({name: choices(name, unit) for name, unit in units.items()})


def _split_experts(units: Mapping[str, Unit], slots: Mapping[str, Slot]) -> Iterator[tuple[str, Unit]]:
    """The experts' down projections have rows of another length, and often another type."""
    for name, unit in units.items():
        down = {layer: shape for layer, shape in unit.layers.items() if slots[layer].role == "ffn_down_exps"}
        yield name, Unit({layer: shape for layer, shape in unit.layers.items() if layer not in down}, unit.itemsize)
        if down:
            yield down_unit(name), Unit(down, unit.itemsize)
