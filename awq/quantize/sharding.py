"""The tensor-parallel sizes that a checkpoint allows: the numbers of GPUs that vLLM's own kernels can split it over."""

import math
from collections.abc import Iterator, Mapping

from transformers import PretrainedConfig

from awq.errors import InputError
from awq.quant.choices import GROUP_SIZES, PER_CHANNEL
from awq.quant.packing import WORD_BITS
from awq.quant.spec import Shape, WeightSpec
from awq.quantize.plan import Plan
from awq.quantize.units import Unit, is_row_parallel
from awq.support.messages import alternatives

SIZES = range(1, 17)


def allowed_sizes(config: PretrainedConfig, plan: Plan) -> list[int]:
    """Empty for a format that vLLM doesn't run. A budget that isn't spent yet gives at least these."""
    if plan.is_gguf or plan.recipe.default.input_bits:
        return []
    layers = {
        (is_row_parallel(layer), shape, plan.recipe.of(layer))
        for name, unit in plan.units.items()
        for layer, shape in unit.layers.items()
        if name not in plan.ends[:2]  # vLLM pads the vocabulary
    }
    return [size for size in SIZES if _splits_heads(config, size) and all(_splits(*each, size) for each in layers)]


def require_shardable(config: PretrainedConfig, units: Mapping[str, Unit], ranks: int, group_size: int | None) -> None:
    """Refuse a size that no choice of groups would allow, or that the chosen group size doesn't."""
    if not _splits_heads(config, ranks):
        offered = alternatives(size for size in SIZES if _splits_heads(config, size))
        raise InputError(
            f"This model's heads can't be split over {ranks} GPUs. Use a tensor-parallel size of {offered}."
        )
    for name, inputs in _row_parallel(units):
        fitting = [size for size in (*GROUP_SIZES, PER_CHANNEL) if _has_whole_groups(inputs, size, ranks)]
        if not fitting or not (group_size in fitting if group_size else set(fitting) & set(GROUP_SIZES)):
            other = f"a group size of {alternatives(fitting)}, or " if fitting else ""
            raise InputError(
                f"Groups of {group_size or min(GROUP_SIZES)} don't divide the {inputs} inputs of {name} over {ranks} "
                f"GPUs. Use {other}another tensor-parallel size."
            )


def _row_parallel(units: Mapping[str, Unit]) -> Iterator[tuple[str, int]]:
    layers = (layer for unit in units.values() for layer in unit.layers.items())
    return ((name, shape.inputs) for name, shape in layers if is_row_parallel(name))


def _splits_heads(config: PretrainedConfig, size: int) -> bool:
    """With more GPUs than heads of keys, several hold each of those."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", None) or size
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    return heads % size == 0 and max(key_heads, size) % min(key_heads, size) == 0


def _splits(is_by_inputs: bool, shape: Shape, spec: WeightSpec, size: int) -> bool:
    whole_words = WORD_BITS // math.gcd(WORD_BITS, spec.bits)
    if size > 1 and shape[is_by_inputs] % (size * whole_words):
        return False
    return not is_by_inputs or _has_whole_groups(shape.inputs, spec.group_size, size)


def _has_whole_groups(inputs: int, group_size: int, size: int) -> bool:
    return inputs % (size * (1 if group_size == PER_CHANNEL else group_size)) == 0
