"""What a run would make and need, from a model's config and the headers of any weight files that are at hand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.writer import SHARD_BYTES
from awq.hf.devices import DeviceLike, resolve_device
from awq.hf.ends import embedding_width
from awq.hf.skeleton import build_skeleton, stated_dtype
from awq.hf.tree import is_within
from awq.hf.weights import Weights
from awq.quant.choices import GROUP_SIZES
from awq.quantize import calibration
from awq.quantize.options import EFFORTS, Options
from awq.quantize.plan import Plan, require_unquantized
from awq.quantize.planner import plan_for
from awq.quantize.report.result import grouped
from awq.quantize.serving import objections
from awq.quantize.sharding import allowed_sizes
from awq.quantize.solve.streams import MAX_STREAM_BYTES
from awq.quantize.survey.passes import spill_bytes
from awq.quantize.trace.blocks import find_blocks
from awq.quantize.units import require_worthwhile
from awq.support.messages import alternatives
from awq.support.sizes import size

FLOAT_BYTES = 4
HESSIANS, STREAMS, EXPERTS = 3.3, 5, 3  # the copies of each that the solver holds at its peak
LOADED_GROUP_BYTES = 4  # a scale and a zero point, in a kernel's layout
USUAL_GROUP = 64  # of the layers that a budget chooses for


@dataclass(frozen=True)
class Estimate:
    """All sizes are in bytes."""

    format: str
    weight_bytes: int  # the most that the weight files will take
    bits_per_weight: float  # the same, for each of the model's parameters
    running_bytes: int  # about what the loaded weights take, without a cache or activations
    quantizing_bytes: int  # about the peak on the quantizer's device
    disk_bytes: int  # about the peak beside the output, with the output
    unquantized: dict[str, str]  # the modules that keep their matrices, and why
    warnings: list[str]
    tensor_parallel_sizes: list[int]  # that vLLM's own kernels can run it at; empty if vLLM doesn't run it

    def __str__(self) -> str:
        skipped = [
            f"  {pattern} ({len(names)} layers): {reason}" if len(names) > 1 else f"  {names[0]}: {reason}"
            for (pattern, reason), names in grouped(self.unquantized).items()
        ]
        return "\n".join(
            [
                f"Format              {self.format}",
                f"Weight files        at most {size(self.weight_bytes)}, {self.bits_per_weight:.2f} bits a weight",
                f"Memory to run       about {size(self.running_bytes)}, and the cache",
                f"Memory to quantize  about {size(self.quantizing_bytes)}",
                f"Disk to quantize    about {size(self.disk_bytes)}",
                *([f"Tensor parallel     {alternatives(sizes)}"] if (sizes := self.tensor_parallel_sizes) else []),
                "Unquantized         norms and biases" + (", and:" if skipped else ""),
                *skipped,
                *self.warnings,
            ]
        )


def estimate(name: str | Path, options: Options, device: DeviceLike = None, **opening: Any) -> Estimate:
    """Running the model may show a few more layers that must stay unquantized."""
    checkpoint = require_unquantized(Checkpoint(name, **opening))
    if checkpoint.has_weights_at_hand():
        model = build_skeleton(checkpoint, checkpoint.stored_dtype())
        plan = plan_for(checkpoint, model, options, Weights(checkpoint, model).carried)
    else:
        model = build_skeleton(checkpoint, stated_dtype(checkpoint))
        plan = plan_for(checkpoint, model, options)

    require_worthwhile(model, plan.recipe, plan.units, plan.skipped)
    files, device, effort = plan.largest_bytes(), resolve_device(device), options.adapted(EFFORTS[options.effort])
    given = options.samples or calibration.DEFAULT_SAMPLES[device.type]
    samples = given + sum(calibration.written_counts(model, given, options.length)) * effort.writes
    stream = samples * options.length * embedding_width(model) * FLOAT_BYTES
    return Estimate(
        f"GGUF {options.mix or ''}".strip() if plan.is_gguf else plan.config.format.title(plan.config.spec),
        files,
        8 * files / plan.parameters,
        files + (0 if plan.is_gguf else _layout_growth(plan)),
        _solver_bytes(model, plan) + STREAMS * stream * (device.type == "cpu" or stream <= MAX_STREAM_BYTES),
        2 * files + min(files, SHARD_BYTES) + 2 * stream + spill_bytes(model, plan, effort, samples * options.length),
        _unquantized(model, plan),
        objections(model, plan),
        allowed_sizes(model.config, plan),
    )


def _layout_growth(plan: Plan) -> int:
    """What the kernels' layouts add to the stored size of the scales and zero points."""
    growth = 0.0
    for name, unit in plan.units.items():
        spec = plan.spec(name)
        group = USUAL_GROUP if plan.budget else spec.group_size if spec.group_size > 0 else max(GROUP_SIZES)
        growth += unit.weights / group * (LOADED_GROUP_BYTES - spec.scale_dtype.itemsize - spec.bits / 8)
    return int(growth)


def _solver_bytes(model: PreTrainedModel, plan: Plan) -> int:
    """The larger of what a block takes, and what the rest of the model does."""
    blocks = find_blocks(model)
    outside = plan.parameters - sum(p.numel() for block in blocks.values() for p in block.parameters())
    peaks = [outside * (2.5 if plan.ends.stored else 1)]
    for prefix, block in blocks.items():
        units = [unit for name, unit in plan.units.items() if is_within(name, prefix)]
        routed = [unit for unit in units if len(unit.layers) > 1]
        dense = sum(p.numel() for p in block.parameters()) - sum(unit.weights for unit in routed)
        experts = sum(EXPERTS * 3 * unit.weights / len(unit.layers) for unit in routed)
        widest = max((inputs for unit in units for _, inputs in unit.layers.values()), default=0)
        peaks.append(dense + experts + HESSIANS * widest**2)
    return int(max(peaks) * FLOAT_BYTES)


def _unquantized(model: PreTrainedModel, plan: Plan) -> dict[str, str]:
    """The plan's skipped layers, and the modules with matrices that lie outside the blocks."""
    blocks, ends, outside = list(find_blocks(model)), (model.get_input_embeddings(), model.get_output_embeddings()), {}
    for name, module in model.named_modules():
        has_matrix = any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
        if has_matrix and name not in plan.ends[:2] and not any(is_within(name, block) for block in blocks):
            is_end = any(module is end for end in ends)
            outside[name] = "--head-bits or --size would quantize it" if is_end else "it lies outside the blocks"
    return outside | plan.skipped
