"""What is settled before the first block is solved: each layer's spec, and the quantized ends."""

from typing import NamedTuple

from torch import Tensor

from awq.quant.grid import Grid
from awq.quantize.allocate import MIN_FILL, allocate
from awq.quantize.job import Job
from awq.quantize.solve.ends import solve_end
from awq.quantize.survey.passes import Survey
from awq.support.messages import get_logger
from awq.support.sizes import size

logger = get_logger(__name__)

# A unit's group size, bits and symmetry, or None if it stays unquantized. The rest of its spec is the plan's.
Choice = list[int] | None


class Outline(NamedTuple):
    choices: dict[str, Choice]  # by unit; empty without a budget
    ends: dict[str, Tensor]  # in the checkpoint's format, by the model's names

    def apply(self, job: Job) -> None:
        job.choose(self.choices)
        for key, tensor in self.ends.items():
            name, _, part = key.rpartition(".")
            job.ends.setdefault(name, {})[part] = tensor


def make_outline(job: Job, survey: Survey) -> Outline:
    """From a survey that has measured. Every worker gets the first one's."""
    choices: dict[str, Choice] = {}
    if job.plan.budget is not None:
        specs = allocate(job.plan, survey.losses)
        choices = {
            name: [spec.group_size, spec.bits, int(spec.symmetric)] if spec else None for name, spec in specs.items()
        }
        choices = job.workers.gather(choices)[0]
        job.choose(choices)
        if (planned := job.plan.quantized_bytes()) < MIN_FILL * job.plan.budget:
            logger.warning("The best model takes about %s, which is less than the budget.", size(planned))
    outline = Outline(choices, {})
    for name in job.plan.ends.stored:
        statistics, weight = survey.end_sums.pop(name).inputs, job.source.load(name, job.device).weight
        assert statistics is not None
        with job.exactly():
            rounded = solve_end(name, weight, statistics, Grid(job.plan.spec(name)), job.effort, job.workers)
        outline.ends.update({f"{name}.{part}": tensor for part, tensor in job.pack(rounded).items()})
    return outline
