"""The plan for a checkpoint: what to quantize and in which groups, settled from the model's shapes alone."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from awq.checkpoint.reader import Checkpoint
from awq.errors import InputError
from awq.formats import output_format
from awq.formats.gptq import PLANAR_BITS, SERVED_BITS
from awq.gguf.description import describe
from awq.hf.ends import NO_ENDS, Ends
from awq.hf.experts import find_experts
from awq.hf.export.regroup import stored_config
from awq.quant.choices import BITS, COMPRESSED_TENSORS, GGUF, GPTQ, GROUP_SIZES, PER_CHANNEL, SCHEMES, W4A16
from awq.quant.packing import CODE_BITS, CODES_PER_WORD, PLANE_RUN
from awq.quant.spec import Recipe, WeightSpec, scale_dtype
from awq.quantize.footprint import other_bytes
from awq.quantize.gguf_planner import make_gguf_plan
from awq.quantize.options import Options
from awq.quantize.plan import Plan
from awq.quantize.sharding import require_shardable
from awq.quantize.solve.rotate.hadamard import factor_sizes
from awq.quantize.trace.blocks import find_blocks
from awq.quantize.units import Unit, end_units, quantizable_ends, take_inventory

MAX_MISFIT = 0.02  # share of the weights that a group size may skip although a smaller one would take them
SERVED_EMBEDDING_BITS = (2, 4, 8)  # vLLM 0.36 takes no code of an embedding to cross from one word to the next
GPTQ_CHOICES = tuple(bits for bits in BITS if bits not in PLANAR_BITS)  # for a size; few tools read planes
SERVED_DENSE = "vLLM runs it unquantized"
# vLLM 0.36 builds these without asking the checkpoint: parts of sparse attention's indexers, and hyper-connections.
_SERVED_DENSE = re.compile(
    r"\.(indexer\.(wk|(scorer\.)?weights_proj)|(indexer|compressor)\.(kv|gate)_proj"
    r"|input_mix_weight_(down|up)|block_inject_weight)$"
)


def plan_for(
    checkpoint: Checkpoint, model: PreTrainedModel, options: Options, carried: Mapping[str, Any] | None = None
) -> Plan:
    """The plan in any format. A GGUF file's also depends on the checkpoint's tokenizer, which it holds."""
    if options.format == GGUF:
        return make_gguf_plan(model, options, describe(checkpoint, model))
    return make_plan(model, options, carried)


def make_plan(model: PreTrainedModel, options: Options, carried: Mapping[str, Any] | None = None) -> Plan:
    """The plan for a model, which may be a skeleton. Its checkpoint will also hold the `carried` tensors."""
    input_bits = SCHEMES[options.scheme]
    dtype = torch.float16 if input_bits else scale_dtype(model.dtype)
    is_gptq, bits = options.format == GPTQ, options.bits or CODE_BITS
    widths = [bits, *([options.head_bits] if options.head_bits in BITS else [])]
    # vLLM takes only symmetric GPTQ. Where it can't take the widths anyway, zero points lose less.
    symmetric = is_gptq and not options.budget and set(widths) <= set(SERVED_BITS)
    spec = WeightSpec(PER_CHANNEL, bits, symmetric, dtype, input_bits=input_bits)
    objection = partial(_objection, spec, is_gptq)
    if input_bits and any(map(find_experts, find_blocks(model).values())):
        raise InputError(f"{options.scheme} doesn't take a mixture of experts. Use the scheme {W4A16}.")
    recipe = Recipe(spec, options.skipped)
    units, skipped, fixed = take_inventory(model, recipe, objection)
    if (ranks := options.tensor_parallel) > 1:
        require_shardable(model.config, units, ranks, options.group_size)
        units = {name: replace(unit, ranks=ranks) for name, unit in units.items()}
    if options.budget and options.group_size is None:
        group_size = PER_CHANNEL  # which fits every unit, until each has its own
    else:
        group_size = _group_size(units, PER_CHANNEL if input_bits else options.group_size)
    misfits = [name for name, unit in units.items() if not unit.fits(group_size)]
    skipped |= dict.fromkeys(misfits, f"groups of {group_size} don't divide its inputs")
    ends = quantizable_ends(model, recipe, skipped) if options.quantizes_ends else NO_ENDS
    if is_gptq:
        ends = _head_alone(model, ends, options, objection, skipped)
    units = {name: unit for name, unit in units.items() if name not in skipped} | dict(end_units(model, ends))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    choice = options.format if options.is_standard or is_gptq else COMPRESSED_TENSORS
    plan = Plan(
        output_format(spec, choice, [replace(spec, bits=width) for width in widths]),
        replace(recipe, default=replace(spec, group_size=group_size)),
        units,
        skipped,
        fixed,
        other_bytes(model, units, carried or {}),
        parameters,
        ends,
        options.budget and options.budget.in_bytes(parameters),
    )
    plan = plan.with_choices(
        {name: _choices(plan, name, options) for name in units if options.budget or name in ends[:2]}
    )
    stored_config(plan.config, plan.inputs())  # which refuses what couldn't be written
    return plan


def _choices(plan: Plan, name: str, options: Options) -> list[WeightSpec | None]:
    """The specs that a unit may have."""
    unit, default, is_end = plan.units[name], plan.recipe.default, name in plan.ends[:2]
    sizes = [size for size in GROUP_SIZES if unit.fits(size)] or [PER_CHANNEL]
    if not options.budget or options.group_size is not None:
        sizes = [default.group_size] if unit.fits(default.group_size) else sizes[:1]
    # vLLM looks rows up only in such an embedding. It can't load a tied one in any case.
    is_lookup = name == plan.ends.embedding and not plan.ends.are_tied
    widths = SERVED_EMBEDDING_BITS if is_lookup else GPTQ_CHOICES if options.format == GPTQ else BITS
    widths, symmetric = (options.head_bits,) if is_end and options.head_bits else widths, is_lookup or default.symmetric
    specs = [replace(default, group_size=size, bits=bits, symmetric=symmetric) for bits in widths for size in sizes]
    return [*specs, None] if is_end and not options.head_bits else [*specs]


def _head_alone(
    model: PreTrainedModel,
    ends: Ends,
    options: Options,
    objection: Callable[[Unit], str | None],
    skipped: dict[str, str],
) -> Ends:
    """GPTQ has no place for a quantized embedding. The ends that it can't hold are added to `skipped`."""
    reasons = {ends.embedding: f"{GPTQ} has no place for a quantized embedding"} if ends.embedding else {}
    if ends.head is not None:
        units = dict(end_units(model, ends))
        if reason := "it is tied to the embedding" if ends.are_tied else objection(units[ends.head]):
            if options.head_bits:
                raise InputError(
                    f"{GPTQ} can't hold this model's head quantized: {reason}. "
                    f"Leave the head bits out, or use the format {COMPRESSED_TENSORS}."
                )
            reasons[ends.head] = reason
    skipped |= reasons
    return Ends(None, None if ends.head in reasons else ends.head, False)


def _objection(spec: WeightSpec, is_gptq: bool, unit: Unit) -> str | None:
    if spec.scheme == W4A16 and any(map(_SERVED_DENSE.search, unit.layers)):
        return SERVED_DENSE
    if any(outputs % CODES_PER_WORD for outputs, _ in unit.layers.values()):
        return f"its outputs aren't a multiple of {CODES_PER_WORD}"
    multiple = CODES_PER_WORD if spec.symmetric else PLANE_RUN  # whole words, at any width that the run may have
    if is_gptq and any(size % multiple for shape in unit.layers.values() for size in shape):
        return f"{GPTQ} needs multiples of {multiple} inputs and outputs"
    for _, inputs in unit.layers.values() if spec.input_bits else ():
        if factor_sizes(inputs) is None:
            return f"{spec.scheme} has no transform of {inputs} inputs, which {W4A16} doesn't need"
    return None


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
