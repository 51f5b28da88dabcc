"""What a run will quantize, with which specs, and how large the result will be."""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError, InputError
from awq.formats.base import Format
from awq.formats.config import QuantConfig
from awq.gguf.description import Description
from awq.hf.ends import NO_ENDS, Ends
from awq.quant.spec import Recipe, WeightSpec
from awq.quantize.footprint import layer_bytes
from awq.quantize.units import Unit
from awq.support.sizes import size, size_to_type


@dataclass(frozen=True)
class Plan:
    """What a run will quantize, by full names. Running a block may yet show that one of its `units` must be skipped.

    With a budget, every unit has its smallest spec until `with_specs` gives it another.
    """

    target: Format | Description  # a checkpoint's format, or all that a GGUF file holds
    recipe: Recipe
    units: dict[str, Unit]
    skipped: dict[str, str]  # modules with a matrix, and why
    fixed: tuple[str, ...]  # modules that must not change at all, not even by a fold
    other_bytes: int  # in the weight files, of all but the units
    parameters: int
    ends: Ends = NO_ENDS  # those to quantize; each is a unit too, but for a tied head
    budget: int | None = None  # bytes
    choices: Mapping[str, list[WeightSpec | None]] = field(default_factory=dict)  # by unit; None is unquantized

    @property
    def is_gguf(self) -> bool:
        return isinstance(self.target, Description)

    @property
    def config(self) -> QuantConfig:
        """The settings of a checkpoint, which a GGUF file isn't."""
        assert isinstance(self.target, Format)
        return QuantConfig(self.target, self.recipe)

    @property
    def needs_outline(self) -> bool:
        """Whether anything must be measured on the whole model before the first block is solved."""
        return self.budget is not None or bool(self.ends.stored)

    def spec(self, unit: str) -> WeightSpec:
        return self.recipe.of(next(iter(self.units[unit].layers)))

    def inputs(self) -> dict[str, int]:
        return {name: inputs for unit in self.units.values() for name, (_, inputs) in unit.layers.items()}

    def unit_bytes(self, unit: str, spec: WeightSpec | None) -> int:
        """A unit's size in the weight files, with that spec or unquantized."""
        layers, itemsize = self.units[unit].layers, self.units[unit].itemsize
        return sum(layer_bytes(name, shape, self.target, spec, itemsize) for name, shape in layers.items())

    def quantized_bytes(self) -> int:
        """The size of the weight files. They may come out a little smaller, and never larger."""
        return self.other_bytes + sum(self.unit_bytes(name, self.spec(name)) for name in self.units)

    def largest_bytes(self) -> int:
        """The same, whichever specs are chosen for a budget."""
        largest = {name: max(specs, key=partial(self.unit_bytes, name)) for name, specs in self.choices.items()}
        return min(self.with_specs(largest).quantized_bytes(), self.budget or sys.maxsize)

    def with_choices(self, choices: Mapping[str, list[WeightSpec | None]]) -> "Plan":
        """The plan with the smallest spec that each of these units may have. With a budget, it keeps the others."""
        smallest = {name: min(specs, key=partial(self.unit_bytes, name)) for name, specs in choices.items()}
        plan = replace(self, choices={} if self.budget is None else choices).with_specs(smallest)
        plan.require_fit()
        return plan

    def with_specs(self, specs: Mapping[str, WeightSpec | None]) -> "Plan":
        """The plan with other specs for some units. One that gets None is no longer a unit."""
        kept = {name: spec for name in self.units if (spec := specs.get(name, self.spec(name)))}
        ends = [name for name in self.ends[:2] if name in kept]
        usual = Counter(spec for name, spec in kept.items() if name not in ends).most_common(1)
        default = usual[0][0] if usual else self.recipe.default
        own = (name for name in kept if kept[name] != default or name in ends)
        overrides = {layer: kept[name] for name in own for layer in self.units[name].layers}
        embedding, head = (name if name in ends else None for name in self.ends[:2])
        return replace(
            self,
            recipe=replace(self.recipe, default=default, overrides=overrides),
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


def require_unquantized(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.is_quantized:
        raise CheckpointError(f"{checkpoint.name} is already quantized. Quantize the original model instead.")
    return checkpoint
