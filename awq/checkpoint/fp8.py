"""Models that were released in FP8. Such a release is the original, so it is read as a dense model, a tensor at a time.

A matrix is 8-bit floats and a tensor of scales: one for the whole, one for each row, or one for each block.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor

from awq.checkpoint.tensors import StoredTensor
from awq.errors import CheckpointError

CODES = (torch.float8_e4m3fn, torch.float8_e5m2)
USUAL_BLOCK = (128, 128)
_METHODS = ("fp8", "fbgemm_fp8")
_SCALES = ("_scale_inv", "_scale")  # after the matrix's name; despite its name, the first multiplies too
# For rounding activations and the cache to FP8, which says nothing of the weights.
_UNNEEDED = ("input_scale", "input_scale_ub", "activation_scale", "q_scale", "k_scale", "v_scale", "kv_scale")


@dataclass(frozen=True, kw_only=True)
class ScaledTensor(StoredTensor):
    """Its own `dtype` is the one that it is read in."""

    codes: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]  # the values along each axis that share a scale

    def read(self) -> Tensor:
        grid = [-(-size // block) for size, block in zip(self.shape, self.block, strict=True)]
        scales = self.scales.read().float().reshape(grid)
        for axis, (size, block) in enumerate(zip(self.shape, self.block, strict=True)):
            if grid[axis] > 1:
                scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
        return self.codes.read().float().mul_(scales).to(self.dtype)

    def mapped(self, files: dict[Path, Tensor]) -> Tensor:
        return self.read()


def is_fp8(settings: object) -> TypeGuard[dict[str, Any]]:
    """Whether quantization settings, which may be anything, describe weights in FP8 and nothing else."""
    if not isinstance(settings, dict) or settings.get("transform_config"):
        return False
    if settings.get("quant_method") == "compressed-tensors":
        return settings.get("format") == "float-quantized"
    return settings.get("quant_method") in _METHODS


def widened(tensors: Mapping[str, StoredTensor], settings: dict[str, Any], owner: str) -> dict[str, StoredTensor]:
    """The tensors, with each matrix and its scales as one, in the 16-bit type of the others."""
    has_float16 = any(tensor.dtype is torch.float16 and tensor.shape[1:] for tensor in tensors.values())
    dtype, stated = torch.float16 if has_float16 else torch.bfloat16, _stated_block(settings, owner)
    found = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] not in _UNNEEDED}
    for name, codes in tensors.items():
        if codes.dtype not in CODES:
            continue
        scales = next((found.pop(name + suffix) for suffix in _SCALES if name + suffix in found), None)
        if scales is None or not scales.dtype.is_floating_point or not (block := _block(codes, scales, stated)):
            raise CheckpointError(
                f"{owner} has {name} in FP8, with no scales in a layout that awq knows. "
                "Write a 16-bit copy with the tool that made it, and give that."
            )
        found[name] = ScaledTensor(codes.path, codes.start, codes.shape, dtype, codes=codes, scales=scales, block=block)
    return found


def _stated_block(settings: dict[str, Any], owner: str) -> Sequence[int]:
    try:
        groups = (group["weights"].get("block_structure") for group in settings.get("config_groups", {}).values())
        rows, columns = settings.get("weight_block_size") or next(filter(None, groups), USUAL_BLOCK)
        if not all(type(size) is int and size > 0 for size in (rows, columns)):
            raise ValueError
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CheckpointError(
            f"The FP8 settings of {owner} give no block of two sizes. Check its config.json."
        ) from None
    return rows, columns


def _block(codes: StoredTensor, scales: StoredTensor, stated: Sequence[int]) -> tuple[int, ...] | None:
    """None unless the scales' shape is that of one of the layouts. Axes before the last two count experts."""
    if len(codes.shape) < 2 or 0 in codes.shape:
        return None
    *experts, rows, columns = codes.shape
    if scales.shape in ((), (1,)):
        return codes.shape
    for block in (stated, (1, columns), (rows, columns)):
        if scales.shape == (*experts, -(-rows // block[0]), -(-columns // block[1])):
            return (*[1] * len(experts), min(block[0], rows), min(block[1], columns))
    return None
