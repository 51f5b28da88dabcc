"""What is settled before the first block is solved: each layer's spec, and the quantized ends."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from awq.quant.block_grid import grid_of
from awq.quant.blocks import TYPES, BlockSpec
from awq.quant.spec import WeightSpec
from awq.quantize.allocate import MIN_FILL, allocate
from awq.quantize.job import Job
from awq.quantize.solve.ends import solve_end
from awq.quantize.survey.passes import Survey
from awq.support.messages import get_logger
from awq.support.sizes import size

logger = get_logger(__name__)

# A unit's GGUF type; or its group size, bits and symmetry, with the rest of the plan's spec; or None, for unquantized.
Choice = str | list[int] | None


class Outline(NamedTuple):
    choices: dict[str, Choice]  # by unit; empty without a budget
    ends: dict[str, Tensor]  # in the checkpoint's format, by the model's names

    def apply(self, job: Job) -> None:
        _choose(job, self.choices)
        for key, tensor in self.ends.items():
            name, _, part = key.rpartition(".")
            job.ends.setdefault(name, {})[part] = tensor


def make_outline(job: Job, survey: Survey) -> Outline:
    """From a survey that has measured. Every worker gets the first one's."""
    choices: dict[str, Choice] = {}
    if job.plan.budget is not None:
        specs = allocate(job.plan, survey.losses)
        choices = job.workers.gather({name: _as_choice(spec) for name, spec in specs.items()})[0]
        _choose(job, choices)
        if (planned := job.plan.quantized_bytes()) < MIN_FILL * job.plan.budget:
            logger.warning("The best model takes about %s, which is less than the budget.", size(planned))
    outline = Outline(choices, {})
    for name in job.plan.ends.stored:
        statistics, weight = survey.end_sums.pop(name).inputs, job.source.load(name, job.device).weight
        assert statistics is not None
        with job.exactly():
            rounded = solve_end(name, weight, statistics, grid_of(job.plan.spec(name)), job.effort, job.workers)
        outline.ends.update({f"{name}.{part}": tensor for part, tensor in job.pack(rounded).items()})
    return outline


def _as_choice(spec: WeightSpec | None) -> Choice:
    if spec is None:
        return None
    return spec.name if isinstance(spec, BlockSpec) else [spec.group_size, spec.bits, int(spec.symmetric)]


def _choose(job: Job, choices: Mapping[str, Choice]) -> None:
    def spec_of(choice: Choice) -> WeightSpec | None:
        if isinstance(choice, list):
            return replace(job.plan.recipe.default, group_size=choice[0], bits=choice[1], symmetric=bool(choice[2]))
        return None if choice is None else TYPES[choice]

    job.plan = job.plan.with_specs({name: spec_of(choice) for name, choice in choices.items()})
