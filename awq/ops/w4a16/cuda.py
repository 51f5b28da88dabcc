"""The CUDA kernels' weight layout (drawn in awq_cuda/gemm/layout.h) and their launch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops.cuda_structs import CudaMatmul
from awq.ops.cuda_support import VECTOR_BYTES, VECTOR_VALUES, launcher
from awq.ops.dispatch import new_outputs
from awq.ops.w4a16.weight import PackedWeight
from awq.quant.spec import Shape, WeightSpec

PANEL_ROWS = 32
SUBPANEL_ROWS = 16
TILE_INPUTS = 128
SUBPANELS = PANEL_ROWS // SUBPANEL_ROWS
SUBPANEL_CODE_WORDS = SUBPANEL_ROWS * TILE_INPUTS // 8
ZERO_MASK = 0xFF  # a 16-bit scale widened to fp32 leaves this byte free for the zero point

FASTEST = -1  # the plan that the extension picks

# Bytes (two neighbouring rows each) go from (panel, subpanel, pair, tile, half, step, upper, quad, odd)
# to (panel, tile, subpanel, half, pair, quad, step, odd, upper).
_BYTE_ORDER = (0, 3, 1, 4, 2, 7, 5, 8, 6)
_BYTE_ORDER_INVERSE = tuple(_BYTE_ORDER.index(axis) for axis in range(len(_BYTE_ORDER)))


def packed_size(spec: WeightSpec, shape: Shape) -> int:
    panels, tiles = _panels_and_tiles(shape)
    groups_per_tile = TILE_INPUTS // tile_group(spec, shape)
    return panels * tiles * SUBPANELS * (SUBPANEL_CODE_WORDS + SUBPANEL_ROWS * groups_per_tile)


def pack(weight: QuantizedWeight) -> Tensor:
    panels, tiles = _panels_and_tiles(weight.shape)
    group = tile_group(weight.spec, weight.shape)
    rows, inputs = panels * PANEL_ROWS, tiles * TILE_INPUTS

    q = _pad_to(weight.q, rows, inputs)
    pairs = (q[0::2] | q[1::2] << 4).view(panels, SUBPANELS, 8, tiles, 2, 4, 2, 4, 2)
    codes = pairs.permute(_BYTE_ORDER).reshape(panels, tiles, SUBPANELS, -1).view(torch.int32)

    scales = weight.scales.float().view(torch.int32) | weight.zeros
    scales = scales.repeat_interleave(math.ceil(weight.group_size / group), dim=1)
    scales = _pad_to(scales, rows, inputs // group).reshape(panels, SUBPANELS, SUBPANEL_ROWS, tiles, -1)
    return settle(torch.cat([codes, scales.permute(0, 3, 1, 4, 2).flatten(3)], dim=3).flatten())


def settle(packed: Tensor) -> Tensor:
    """Waits for writes of packed weights, which a matmul reads before the kernel ahead of it has ended."""
    if packed.is_cuda and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(packed.device).synchronize()
    return packed


def unpack(weight: PackedWeight) -> QuantizedWeight:
    words, spec, shape = weight
    panels, tiles = _panels_and_tiles(shape)
    rows = panels * PANEL_ROWS
    subpanels = words.view(panels, tiles, SUBPANELS, -1)

    pairs = (
        subpanels[..., :SUBPANEL_CODE_WORDS]
        .contiguous()
        .view(torch.uint8)
        .view(panels, tiles, SUBPANELS, 2, 8, 4, 4, 2, 2)
    )
    pairs = pairs.permute(_BYTE_ORDER_INVERSE).reshape(rows // 2, -1)
    q = torch.stack([pairs & 0xF, pairs >> 4], dim=1).view(rows, -1)[: shape.outputs, : shape.inputs]

    scales = (
        subpanels[..., SUBPANEL_CODE_WORDS:].unflatten(3, (-1, SUBPANEL_ROWS)).permute(0, 2, 4, 1, 3).reshape(rows, -1)
    )
    repeats = math.ceil(spec.group_size / tile_group(spec, shape))
    scales = scales[: shape.outputs, ::repeats][:, : spec.groups(shape.inputs)].contiguous()
    return QuantizedWeight(q, (scales & ZERO_MASK).to(torch.uint8), (scales & ~ZERO_MASK).view(torch.float32))


def kernel(
    device: torch.device, dtype: torch.dtype, spec: WeightSpec, shape: Shape, plan: int = FASTEST
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """The launcher for one shape of weight. It takes checked arguments, and a contiguous `x`."""
    launch = launcher("w4a16", CudaMatmul, device, dtype, plan, refusal=_too_large)
    (outputs, inputs), group, bfloat16 = _launch_shape(shape), tile_group(spec, shape), dtype is torch.bfloat16

    def run(x: Tensor, words: Tensor, bias: Tensor | None) -> Tensor:
        if x.data_ptr() % VECTOR_BYTES:
            x = x.clone()
        y, tokens = new_outputs(x, outputs)
        if tokens:
            launch(
                x=x,
                weight=words,
                bias=bias,
                y=y,
                tokens=tokens,
                outputs=outputs,
                inputs=inputs,
                group=group,
                bfloat16=bfloat16,
            )
        return y

    def run_padded(x: Tensor, words: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else functional.pad(bias, (0, outputs - shape.outputs))
        return run(functional.pad(x, (0, inputs - shape.inputs)), words, bias)[..., : shape.outputs].contiguous()

    return run if (outputs, inputs) == shape else run_padded


def plans(device: torch.device, tokens: int, spec: WeightSpec, shape: Shape) -> tuple[str, ...]:
    """Names every way that the card can run a matmul. Tests and tuning pass an index into these as `plan`."""
    (outputs, inputs), unread = _launch_shape(shape), torch.empty(0)
    return launcher("w4a16_plans", CudaMatmul, device, torch.float16, refusal=_too_large)(
        x=unread,
        weight=unread,
        bias=None,
        y=unread,
        tokens=tokens,
        outputs=outputs,
        inputs=inputs,
        group=tile_group(spec, shape),
        bfloat16=False,
    )


def tile_group(spec: WeightSpec, shape: Shape) -> int:
    """The group size within a K tile: 32, 64 or 128. A longer group is stored as several with the same scale."""
    return TILE_INPUTS if spec.group_size == shape.inputs else math.gcd(spec.group_size, TILE_INPUTS)


def _too_large(_: str, error: Exception) -> InputError:
    return InputError(f"This matmul is too large: {error}. Split it.")


def _launch_shape(shape: Shape) -> Shape:
    """The shape in which rows of x and y are whole vectors."""
    return Shape(*(count + -count % VECTOR_VALUES for count in shape))


def _panels_and_tiles(shape: Shape) -> tuple[int, int]:
    return math.ceil(shape.outputs / PANEL_ROWS), math.ceil(shape.inputs / TILE_INPUTS)


def _pad_to(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    return functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix))).contiguous()
