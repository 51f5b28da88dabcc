"""The CUDA kernels' weight layout (drawn in awq_cuda/gemm/layout.h) and their launch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from awq import _native
from awq.errors import KernelError
from awq.formats.plain import QuantizedWeight

DTYPES = (torch.float16, torch.bfloat16)

PANEL_ROWS = 64
STRIP_ROWS = 16
TILE_INPUTS = 128
STRIPS = PANEL_ROWS // STRIP_ROWS
STRIP_CODE_WORDS = STRIP_ROWS * TILE_INPUTS // 8
ZERO_MASK = 0xFF  # a 16-bit scale widened to fp32 leaves this byte free for the zero point

VECTOR_BYTES = 16  # the kernels copy activations in pieces of this size
VECTOR_VALUES = 8
MAX_FEATURES = 2**24
MAX_TOKENS = 2**30

# Bytes (two neighbouring rows each) go from (panel, strip, pair, tile, half, step, upper, quad, odd)
# to (panel, tile, strip, half, pair, quad, step, odd, upper).
_BYTE_ORDER = (0, 3, 1, 4, 2, 7, 5, 8, 6)
_BYTE_ORDER_INVERSE = tuple(_BYTE_ORDER.index(axis) for axis in range(len(_BYTE_ORDER)))


def packed_size(out_features: int, in_features: int, group_size: int) -> int:
    panels, tiles = _grid(out_features, in_features)
    groups_per_tile = TILE_INPUTS // _tile_group(in_features, group_size)
    return panels * tiles * STRIPS * (STRIP_CODE_WORDS + STRIP_ROWS * groups_per_tile)


def pack(weight: QuantizedWeight) -> Tensor:
    panels, tiles = _grid(weight.out_features, weight.in_features)
    tile_group = _tile_group(weight.in_features, weight.group_size)
    rows, inputs = panels * PANEL_ROWS, tiles * TILE_INPUTS

    q = _pad_to(weight.q, rows, inputs)
    pairs = (q[0::2] | q[1::2] << 4).view(panels, STRIPS, 8, tiles, 2, 4, 2, 4, 2)
    codes = pairs.permute(_BYTE_ORDER).reshape(panels, tiles, STRIPS, -1).view(torch.int32)

    grids = weight.scales.float().view(torch.int32) | weight.zeros
    grids = grids.repeat_interleave(math.ceil(weight.group_size / tile_group), dim=1)
    grids = _pad_to(grids, rows, inputs // tile_group).reshape(panels, STRIPS, STRIP_ROWS, tiles, -1)
    packed = torch.cat([codes, grids.permute(0, 3, 1, 4, 2).flatten(3)], dim=3).flatten()
    if packed.is_cuda and not torch.cuda.is_current_stream_capturing():
        # A matmul starts to read its weights before the kernel ahead of it in the stream has ended.
        torch.cuda.current_stream(packed.device).synchronize()
    return packed


def unpack(packed: Tensor, out_features: int, in_features: int, group_size: int) -> QuantizedWeight:
    panels, tiles = _grid(out_features, in_features)
    rows = panels * PANEL_ROWS
    strips = packed.view(panels, tiles, STRIPS, -1)

    pairs = strips[..., :STRIP_CODE_WORDS].contiguous().view(torch.uint8).view(panels, tiles, STRIPS, 2, 8, 4, 4, 2, 2)
    pairs = pairs.permute(_BYTE_ORDER_INVERSE).reshape(rows // 2, -1)
    q = torch.stack([pairs & 0xF, pairs >> 4], dim=1).view(rows, -1)[:out_features, :in_features]

    grids = strips[..., STRIP_CODE_WORDS:].unflatten(3, (-1, STRIP_ROWS)).permute(0, 2, 4, 1, 3).reshape(rows, -1)
    repeats = math.ceil(group_size / _tile_group(in_features, group_size))
    grids = grids[:out_features, ::repeats][:, : in_features // group_size].contiguous()
    return QuantizedWeight(q, (grids & ZERO_MASK).to(torch.uint8), (grids & ~ZERO_MASK).view(torch.float32))


def kernel(
    device: torch.device,
    dtype: torch.dtype,
    out_features: int,
    in_features: int,
    group_size: int,
    plan: tuple[int, ...] = (),
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """The launcher for one shape of weight. Tests and tuning pass a `plan` to overrule the choice of tile."""
    _check_supported(device, dtype, out_features, in_features)
    launch = _native.load("cuda").w4a16_linear
    current_stream = torch._C._cuda_getCurrentRawStream
    index = device.index
    input_padding, output_padding = -in_features % VECTOR_VALUES, out_features % 2
    outputs = out_features + output_padding
    tile_group = _tile_group(in_features, group_size)
    constants = (outputs, in_features + input_padding, tile_group, dtype is torch.bfloat16, index, *plan)

    def run(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        tokens = x.numel() // in_features
        if input_padding:
            x = functional.pad(x, (0, input_padding))
        elif x.data_ptr() % VECTOR_BYTES:
            x = x.clone()
        y = x.new_empty((*x.shape[:-1], outputs))
        bias_pointer = 0 if bias is None else bias.data_ptr()
        error = launch(
            x.data_ptr(), packed.data_ptr(), bias_pointer, y.data_ptr(), current_stream(index), tokens, *constants
        )
        if error:
            raise KernelError(f"The 4-bit matmul didn't launch on {device}: {error}. Run `awq doctor`.")
        return y

    def run_odd(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        return run(x, packed, None if bias is None else functional.pad(bias, (0, 1)))[..., :-1].contiguous()

    return run_odd if output_padding else run


def _check_supported(device: torch.device, dtype: torch.dtype, out_features: int, in_features: int) -> None:
    raise KernelError("The CUDA kernels are not built.")


def _grid(out_features: int, in_features: int) -> tuple[int, int]:
    return math.ceil(out_features / PANEL_ROWS), math.ceil(in_features / TILE_INPUTS)


def _tile_group(in_features: int, group_size: int) -> int:
    """32, 64 or 128: a longer group is stored as several of these with the same scale."""
    return TILE_INPUTS if group_size == in_features else math.gcd(group_size, TILE_INPUTS)


def _pad_to(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    return functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix))).contiguous()
