"""The CUDA kernels' weight layout (drawn in awq_cuda/gemm/layout.h) and their launch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops.cuda_support import VECTOR_BYTES, VECTOR_VALUES, extension, failed_launch

BAND_ROWS = 32
STRIP_ROWS = 16
TILE_INPUTS = 128
STRIPS = BAND_ROWS // STRIP_ROWS
STRIP_CODE_WORDS = STRIP_ROWS * TILE_INPUTS // 8
ZERO_MASK = 0xFF  # a 16-bit scale widened to fp32 leaves this byte free for the zero point

FASTEST = -1  # the plan that the extension picks

# Bytes (two neighbouring rows each) go from (band, strip, pair, tile, half, step, upper, quad, odd)
# to (band, tile, strip, half, pair, quad, step, odd, upper).
_BYTE_ORDER = (0, 3, 1, 4, 2, 7, 5, 8, 6)
_BYTE_ORDER_INVERSE = tuple(_BYTE_ORDER.index(axis) for axis in range(len(_BYTE_ORDER)))


def packed_size(out_features: int, in_features: int, group_size: int) -> int:
    bands, tiles = _grid(out_features, in_features)
    groups_per_tile = TILE_INPUTS // tile_group(in_features, group_size)
    return bands * tiles * STRIPS * (STRIP_CODE_WORDS + STRIP_ROWS * groups_per_tile)


def pack(weight: QuantizedWeight) -> Tensor:
    bands, tiles = _grid(weight.out_features, weight.in_features)
    group = tile_group(weight.in_features, weight.group_size)
    rows, inputs = bands * BAND_ROWS, tiles * TILE_INPUTS

    q = _pad_to(weight.q, rows, inputs)
    pairs = (q[0::2] | q[1::2] << 4).view(bands, STRIPS, 8, tiles, 2, 4, 2, 4, 2)
    codes = pairs.permute(_BYTE_ORDER).reshape(bands, tiles, STRIPS, -1).view(torch.int32)

    scales = weight.scales.float().view(torch.int32) | weight.zeros
    scales = scales.repeat_interleave(math.ceil(weight.group_size / group), dim=1)
    scales = _pad_to(scales, rows, inputs // group).reshape(bands, STRIPS, STRIP_ROWS, tiles, -1)
    return settle(torch.cat([codes, scales.permute(0, 3, 1, 4, 2).flatten(3)], dim=3).flatten())


def settle(packed: Tensor) -> Tensor:
    """Must follow any write of packed weights: a matmul reads them before the kernel ahead of it has ended."""
    if packed.is_cuda and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(packed.device).synchronize()
    return packed


def unpack(packed: Tensor, out_features: int, in_features: int, group_size: int) -> QuantizedWeight:
    bands, tiles = _grid(out_features, in_features)
    rows = bands * BAND_ROWS
    strips = packed.view(bands, tiles, STRIPS, -1)

    pairs = strips[..., :STRIP_CODE_WORDS].contiguous().view(torch.uint8).view(bands, tiles, STRIPS, 2, 8, 4, 4, 2, 2)
    pairs = pairs.permute(_BYTE_ORDER_INVERSE).reshape(rows // 2, -1)
    q = torch.stack([pairs & 0xF, pairs >> 4], dim=1).view(rows, -1)[:out_features, :in_features]

    scales = strips[..., STRIP_CODE_WORDS:].unflatten(3, (-1, STRIP_ROWS)).permute(0, 2, 4, 1, 3).reshape(rows, -1)
    repeats = math.ceil(group_size / tile_group(in_features, group_size))
    scales = scales[:out_features, ::repeats][:, : in_features // group_size].contiguous()
    return QuantizedWeight(q, (scales & ZERO_MASK).to(torch.uint8), (scales & ~ZERO_MASK).view(torch.float32))


def kernel(
    device: torch.device, dtype: torch.dtype, out_features: int, in_features: int, group_size: int, plan: int = FASTEST
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """The launcher for one shape of weight. It takes checked arguments: a contiguous `x` with at least one token."""
    launch = extension(device, dtype).w4a16
    current_stream, index = torch._C._cuda_getCurrentRawStream, device.index
    outputs, inputs, group = _launch_shape(out_features, in_features, group_size)
    constants = (outputs, inputs, group, dtype is torch.bfloat16, plan)

    def run(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        if x.data_ptr() % VECTOR_BYTES:
            x = x.clone()
        *leading, _ = x.shape
        y = x.new_empty(*leading, outputs)
        pointers = (x.data_ptr(), packed.data_ptr(), 0 if bias is None else bias.data_ptr(), y.data_ptr())
        try:
            launch(*pointers, x.numel() // inputs, *constants, current_stream(index), index)
        except ValueError as error:
            raise InputError(f"This matmul is too large: {error}. Split it.") from None
        except RuntimeError as error:
            raise failed_launch("w4a16", device, error) from None
        return y

    def run_padded(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else functional.pad(bias, (0, outputs - out_features))
        return run(functional.pad(x, (0, inputs - in_features)), packed, bias)[..., :out_features].contiguous()

    return run if (outputs, inputs) == (out_features, in_features) else run_padded


def plans(device: torch.device, tokens: int, out_features: int, in_features: int, group_size: int) -> tuple[str, ...]:
    """Names every way that the card can run a matmul. Tests and tuning pass an index into these as `plan`."""
    shape = _launch_shape(out_features, in_features, group_size)
    return extension(device, torch.float16).w4a16_plans(0, 0, 0, 0, tokens, *shape, False, device.index)


def _launch_shape(out_features: int, in_features: int, group_size: int) -> tuple[int, int, int]:
    """Rows of x and y are whole vectors."""
    outputs, inputs = (count + -count % VECTOR_VALUES for count in (out_features, in_features))
    return outputs, inputs, tile_group(in_features, group_size)


def _grid(out_features: int, in_features: int) -> tuple[int, int]:
    return math.ceil(out_features / BAND_ROWS), math.ceil(in_features / TILE_INPUTS)


def tile_group(in_features: int, group_size: int) -> int:
    """32, 64 or 128: a longer group is stored as several of these with the same scale."""
    return TILE_INPUTS if group_size == in_features else math.gcd(group_size, TILE_INPUTS)


def _pad_to(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    return functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix))).contiguous()
