"""A job on a model that stays on disk, and what tells one such job from another."""

from typing import Any

import torch

from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError, InputError
from awq.hf.skeleton import build_skeleton
from awq.hf.weights import Weights
from awq.quantize.job import Job
from awq.quantize.options import Options
from awq.quantize.plan import make_plan
from awq.quantize.run.distributed import Workers
from awq.quantize.run.journal import source_digest


class StoredJob(Job):
    """Every worker makes one, from a folder or a hub id. They refuse to go on unless all have made the same."""

    source: Weights

    def __init__(self, name: str, options: Options, workers: Workers) -> None:
        with workers.together():
            checkpoint = Checkpoint(name)
            if checkpoint.is_quantized:
                raise CheckpointError(f"{name} is already quantized. Quantize the original model instead.")
            make_plan(build_skeleton(checkpoint, torch.float32), options)  # refuse before any long download
            model = build_skeleton(checkpoint, checkpoint.stored_dtype())
            super().__init__(checkpoint, model, Weights(checkpoint, model), options, workers)
            format, spec = self.plan.config.format, self.plan.config.spec
            self.identity = {  # the resume state stores these keys and values
                "model": source_digest(checkpoint),
                "scheme": spec.scheme,
                "group size": spec.group_size,
                "format": spec.scheme if spec.input_bits else format.name,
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
            return "another source model" if key == "model" else f"the {key} {value}, not {ours.get(key)}"
    return None
