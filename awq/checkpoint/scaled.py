"""Releases in FP8 or MXFP4. Such a release is the original, so it is read as a dense model, a tensor at a time.

A matrix is small floats and a tensor of scales: one for the whole, one for each row, or one for each block.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor

from awq.checkpoint.tensors import StoredTensor
from awq.errors import CheckpointError

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FP4 = (torch.uint8, torch.int8)  # two values a byte, the first in its low bits
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by a value's low three bits; the fourth is its sign
USUAL_BLOCK, MX_BLOCK = (128, 128), (1, 32)
EXPONENT_BIAS = 127  # of a scale that is one byte, and a power of two

_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4")
_COMPRESSED_FORMATS = ("float-quantized", "mxfp8-quantized", "mxfp4-pack-quantized")
_GPT_OSS = "_blocks"  # its codes are [experts, outputs, blocks, 16 bytes], and the model's matrices are transposed
# How the name of some codes ends, how that of their scales does, and how that of the matrix does.
_NAMES = (
    ("", "_scale_inv", ""),  # despite their name, these multiply too
    ("", "_scale", ""),
    ("weight", "scale", "weight"),
    ("weight", "qscale_weight", "weight"),
    ("_packed", "_scale", ""),
    (_GPT_OSS, "_scales", ""),
)
# For rounding activations and the cache, which says nothing of the weights.
_UNNEEDED = (
    "input_scale",
    "input_scale_ub",
    "activation_scale",
    "qscale_act",
    *(f"{x}_scale" for x in ["q", "k", "v", "kv"]),
)


@dataclass(frozen=True, kw_only=True)
class ScaledTensor(StoredTensor):
    """Its own `dtype` is the one that it is read in."""

    codes: StoredTensor
    scales: StoredTensor
    block: tuple[int, int]  # the rows and columns of codes that share a scale
    is_transposed: bool

    def read(self) -> Tensor:
        dense = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        *_, rows, columns = (stored := dense.mT if self.is_transposed else dense).shape
        matrices = stored.view(-1, rows, columns)
        codes, scales = self.codes.read().view(len(matrices), rows, -1), self.scales.read()
        scales = (scales.float() - EXPONENT_BIAS).exp2() if scales.dtype is torch.uint8 else scales.float()
        scales = scales.expand(len(matrices)) if scales.numel() == 1 and scales.dim() < 2 else scales
        row, column = (
            torch.arange(size, device="cpu") // step for size, step in zip((rows, columns), self.block, strict=True)
        )
        scales = scales.reshape(len(matrices), int(row[-1]) + 1, -1)
        for matrix, its_codes, its_scales in zip(matrices, codes, scales, strict=True):  # an expert at a time in fp32
            matrix.copy_(_values(its_codes).mul_(its_scales[:, column][row]))
        return dense

    def mapped(self, files: dict[Path, Tensor]) -> Tensor:
        return self.read()


def is_scaled(settings: object) -> TypeGuard[dict[str, Any]]:
    """Whether quantization settings, which may be anything, describe weights in FP8 or MXFP4 and nothing else."""
    if not isinstance(settings, dict) or settings.get("transform_config"):
        return False
    if settings.get("quant_method") != "compressed-tensors":
        return settings.get("quant_method") in _METHODS
    formats = [group.get("format") or settings.get("format") for group in _groups(settings)] or [settings.get("format")]
    return all(format in _COMPRESSED_FORMATS for format in formats)


def widened(tensors: Mapping[str, StoredTensor], settings: dict[str, Any], owner: str) -> dict[str, StoredTensor]:
    """The tensors, with each matrix and its scales as one, in the 16-bit type of the others."""
    has_float16 = any(tensor.dtype is torch.float16 and tensor.shape[1:] for tensor in tensors.values())
    dtype, stated = torch.float16 if has_float16 else torch.bfloat16, _stated_block(settings, owner)
    found = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] not in _UNNEEDED}
    for name, codes in tensors.items():
        if codes.dtype not in (*FP8, *FP4):
            continue
        spellings = ((name.removesuffix(end), rest) for end, *rest in _NAMES if name.endswith(end))
        scales, matrix = next(((stem + s, stem + m) for stem, (s, m) in spellings if stem + s in found), ("", name))
        if codes.dtype in FP4 and not scales:  # plain bytes, or some matrix's scales
            continue
        is_transposed = name.endswith(_GPT_OSS)
        shape = _shape(codes, is_transposed)
        if not scales or not (block := _block(shape, found[scales], MX_BLOCK if codes.dtype in FP4 else stated)):
            raise CheckpointError(
                f"{owner} has {name} in {'FP8' if codes.dtype in FP8 else 'FP4'}, with no scales in a layout that awq "
                "knows. Write a 16-bit copy with the tool that made it, and give that."
            )
        del found[name]
        found[matrix] = ScaledTensor(
            codes.path,
            codes.start,
            (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape,
            dtype,
            codes=codes,
            scales=found.pop(scales),
            block=block,
            is_transposed=is_transposed,
        )
    return found


def _values(codes: Tensor) -> Tensor:
    """A matrix of codes, in fp32."""
    if codes.dtype in FP8:
        return codes.float()
    magnitudes = torch.tensor(FP4_MAGNITUDES, dtype=torch.float32, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])
    return torch.cartesian_prod(values, values).flip(1)[codes.view(torch.uint8).int()].flatten(1)


def _shape(codes: StoredTensor, is_in_blocks: bool) -> tuple[int, ...]:
    """Of the values, as the codes lie. Any axis before the last two counts experts."""
    if len(codes.shape) - is_in_blocks not in (2, 3) or 0 in codes.shape:
        return ()
    *others, columns = codes.shape
    if is_in_blocks:
        columns *= others.pop()
    return (*others, columns * (2 if codes.dtype in FP4 else 1))


def _groups(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    groups = settings.get("config_groups")
    return (group for group in (groups.values() if isinstance(groups, dict) else ()) if isinstance(group, dict))


def _stated_block(settings: dict[str, Any], owner: str) -> Sequence[int]:
    try:
        blocks = (group["weights"].get("block_structure") for group in _groups(settings))
        rows, columns = settings.get("weight_block_size") or next(filter(None, blocks), USUAL_BLOCK)
        if not all(type(size) is int and size > 0 for size in (rows, columns)):
            raise ValueError
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CheckpointError(
            f"The FP8 settings of {owner} give no block of two sizes. Check its config.json."
        ) from None
    return rows, columns


def _block(shape: tuple[int, ...], scales: StoredTensor, stated: Sequence[int]) -> tuple[int, int] | None:
    """None unless the scales are in one of the layouts."""
    if not shape or not (scales.dtype.is_floating_point or scales.dtype is torch.uint8):
        return None
    *experts, rows, columns = shape
    if scales.shape in ((), (1,)):
        return rows, columns
    for block in (stated, MX_BLOCK, (1, columns), (rows, columns)):
        if scales.shape == (*experts, -(-rows // block[0]), -(-columns // block[1])):
            return min(block[0], rows), min(block[1], columns)
    return None
