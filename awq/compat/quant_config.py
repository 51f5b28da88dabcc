"""The `quant_config` that scripts written for AutoAWQ pass to `quantize`."""

from typing import Any

from awq.errors import InputError
from awq.formats import GEMM
from awq.formats.awq import FIXED, SKIPPED, require_fixed, respelled
from awq.formats.settings import group_size, module_names, require, section
from awq.quant.packing import CODE_BITS
from awq.support.messages import get_logger

logger = get_logger(__name__)

_OTHER_VERSIONS = ("gemv", "gemv_fast", "marlin")


def read_quant_config(
    quant_config: object, bits: int | None, more_skipped: object, scale_only: bool
) -> tuple[int | None, int | None, tuple[str, ...]]:
    """The bits and the group size, if they are given, and the modules to skip. An unknown key is a typing mistake."""
    given = section({} if quant_config is None else quant_config, "Quantization settings")
    values = respelled(_without_kernel_choices(dict(given), scale_only))
    if unknown := [key for key in values if key not in (*FIXED, "version", "group_size", SKIPPED)]:
        raise InputError(
            f"quant_config has no setting {unknown[0]!r}. "
            "It takes q_group_size, modules_to_not_convert, w_bit, zero_point and version."
        )
    require("version", values.get("version", GEMM.name), GEMM.name)
    stated = values.pop("bits", bits)
    if bits not in (None, stated):
        raise InputError(f"w_bit is {stated!r:.80} and bits is {bits!r:.80}. Give one of them.")
    require_fixed(values)
    skipped = module_names(values, SKIPPED) + module_names({SKIPPED: more_skipped}, SKIPPED)
    return stated, group_size(values["group_size"]) if "group_size" in values else None, tuple(dict.fromkeys(skipped))


def _without_kernel_choices(settings: dict[str, Any], scale_only: bool) -> dict[str, Any]:
    """AutoAWQ has a format for each of its kernels, where one serves all of awq's and vLLM's."""
    if str(settings.get("version")).lower() in _OTHER_VERSIONS:
        version = settings.pop("version")
        logger.warning("`version` %s has no effect: awq writes GEMM, which it and vLLM repack for any kernel.", version)
        if version.lower() == "marlin" and settings.get("zero_point") is False:
            del settings["zero_point"]
            logger.warning("`zero_point` has no effect: GEMM always has zero points, which lose less.")
    if scale_only and settings.get("w_bit", CODE_BITS) != CODE_BITS:
        del settings["w_bit"]
        logger.warning("`w_bit` has no effect: the scales are chosen for %d bits, which `pack` would write.", CODE_BITS)
    return settings
