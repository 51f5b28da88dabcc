"""Per-channel experts in the AWQ format, stored as groups that all have the row's scale.

vLLM and SGLang divide an expert's width by the group size even when that is -1. No weight changes.
"""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from awq.errors import InputError
from awq.formats import COMPRESSED, GEMM
from awq.formats.config import QuantConfig
from awq.quant.choices import GROUP_SIZES, PER_CHANNEL


def stored_config(config: QuantConfig, inputs: Mapping[str, int]) -> QuantConfig:
    """The settings as config.json will state them. `inputs` has each quantized layer's number of inputs."""
    if (config.format, config.spec.group_size) != (GEMM, PER_CHANNEL) or not any(
        ".experts." in name for name in inputs
    ):
        return config
    if misfit := next((name for name, count in inputs.items() if count % min(GROUP_SIZES)), None):
        raise InputError(
            f"The AWQ format stores experts in groups, and none divides the {inputs[misfit]} inputs of {misfit}. "
            f"Use the format {COMPRESSED.name}."
        )
    fitting = (size for size in GROUP_SIZES if all(count % size == 0 for count in inputs.values()))
    return config.with_spec(group_size=next(fitting))


def regrouped(tensors: Iterable[tuple[str, Tensor]], group_size: int) -> Iterator[tuple[str, Tensor]]:
    """The tensors, with scales and zeros repeated for each group. A layer's qweight must come first."""
    inputs: dict[str, int] = {}
    for key, tensor in tensors:
        layer, _, part = key.rpartition(".")
        if part == "qweight":
            inputs[layer] = len(tensor)
        is_per_group = part in ("qzeros", "scales") and layer in inputs
        yield key, tensor.expand(inputs[layer] // group_size, -1) if is_per_group else tensor
