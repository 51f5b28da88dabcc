"""A job on a model that stays on disk, and what tells one such job from another."""

from typing import Any

from awq.checkpoint.reader import Checkpoint
from awq.errors import InputError
from awq.hf.skeleton import build_skeleton, stated_dtype
from awq.hf.weights import Weights
from awq.quant.choices import GGUF
from awq.quant.packing import CODE_BITS
from awq.quantize.job import Job
from awq.quantize.options import Options
from awq.quantize.plan import require_unquantized
from awq.quantize.planner import plan_for
from awq.quantize.run.distributed import Workers
from awq.quantize.run.journal import source_digest
from awq.quantize.units import require_worthwhile

# In a run that doesn't state them.
LATER_SETTINGS = {
    "size in bytes": None,
    "bits": CODE_BITS,
    "head bits": None,
    "GGUF type": None,
    "layers to ignore": None,
    "tensor-parallel size": 1,
}


class StoredJob(Job):
    """Every worker makes one, from a folder or a hub id. They refuse to go on unless all have made the same."""

    source: Weights

    def __init__(self, name: str, options: Options, workers: Workers, **opening: Any) -> None:
        with workers.together():
            checkpoint = require_unquantized(Checkpoint(name, **opening))
            if not checkpoint.has_weights_at_hand():  # refuse before any long download
                plan = plan_for(checkpoint, model := build_skeleton(checkpoint, stated_dtype(checkpoint)), options)
                require_worthwhile(model, plan.recipe, plan.units, plan.skipped)
            model = build_skeleton(checkpoint, checkpoint.stored_dtype())
            weights = Weights(checkpoint, model)
            super().__init__(checkpoint, model, weights, options, workers, weights.carried)
            spec = self.plan.recipe.default
            format = GGUF if self.plan.is_gguf else self.plan.config.format.name
            self.identity = {  # the resume state stores these keys and values
                "model": source_digest(checkpoint),
                "size in bytes": self.plan.budget,
                "bits": options.bits or CODE_BITS,
                "head bits": options.head_bits if options.quantizes_ends or options.size or self.plan.is_gguf else None,
                "scheme": spec.scheme,
                "group size": spec.group_size,
                "format": spec.scheme if spec.input_bits else format,
                "GGUF type": options.mix,
                "layers to ignore": ", ".join(sorted(set(options.skipped))) or None,
                "tensor-parallel size": options.tensor_parallel,
                "effort": options.effort,
                "number of samples": self.sample_count,
                "sample length": self.length,
            }
        for theirs in workers.gather(self.identity):
            if found := difference(theirs, self.identity):
                raise InputError(f"Another worker has {found}. Start the same command on every machine.")


def difference(theirs: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """The first of their settings that isn't ours, in words."""
    for key, value in theirs.items():
        if ours.get(key) != value:
            return (
                "another source model"
                if key == "model"
                else f"the {key} {value or 'unset'}, not {ours.get(key) or 'unset'}"
            )
    return None
