"""The CUDA kernels' weight layout (drawn in awq_cuda/gemm/layout.h) and their launch."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops.cuda_structs import CudaMatmul
from awq.ops.cuda_support import VECTOR_BYTES, VECTOR_VALUES, launcher
from awq.ops.dispatch import new_outputs
from awq.ops.w4a16.lanes import from_lanes, to_lanes
from awq.ops.w4a16.weight import ZERO_MASK, PackedWeight
from awq.quant.spec import Shape, WeightSpec

PANEL_ROWS = 32
SUBPANEL_ROWS = 16
TILE_INPUTS = 128
SUBPANELS = PANEL_ROWS // SUBPANEL_ROWS
WARP_LANES = 32
LANE_BITS = 16  # of a word
SLAB_CODES = 1 << 26  # converted at a time, which bounds the temporaries of a head

FASTEST = -1  # the plan that the extension picks

# A weight's rows are (panel, subpanel, pair, row), and its pairs of inputs (tile, half, step, upper, quad). They go to
# (step, upper, row), which numbers a lane's codes, and (panel, tile, subpanel, half, pair, quad).
_ORDER = (6, 7, 3, 0, 4, 1, 5, 2, 8)
_ORDER_INVERSE = tuple(_ORDER.index(axis) for axis in range(len(_ORDER)))


def packed_size(spec: WeightSpec, shape: Shape) -> int:
    panels, tiles = _panels_and_tiles(shape)
    groups_per_tile = TILE_INPUTS // tile_group(spec, shape)
    return panels * tiles * SUBPANELS * (_code_words(spec.bits) + SUBPANEL_ROWS * groups_per_tile)


def pack(weight: QuantizedWeight) -> Tensor:
    panels, tiles = _panels_and_tiles(weight.shape)
    group = tile_group(weight.spec, weight.shape)
    rows, inputs = panels * PANEL_ROWS, tiles * TILE_INPUTS

    q, code_words = _pad_to(weight.q, rows, inputs), _code_words(weight.bits)
    packed = q.new_empty(packed_size(weight.spec, weight.shape), dtype=torch.int32).view(panels, tiles, SUBPANELS, -1)
    step = max(1, SLAB_CODES // (PANEL_ROWS * inputs))
    for slab, codes in zip(packed.split(step), q.split(step * PANEL_ROWS), strict=True):
        pairs = codes.short().view(torch.int32).view(-1, SUBPANELS, 8, 2, tiles, 2, 4, 2, 4).permute(_ORDER)
        words = to_lanes(pairs.reshape(LANE_BITS, -1, WARP_LANES).unbind(), weight.bits)
        runs = [torch.stack(words[run], dim=2).flatten(1) for run in _runs(weight.bits)]
        slab[..., :code_words] = torch.cat(runs, dim=1).view(-1, tiles, SUBPANELS, code_words)

    scales = weight.scales.float().view(torch.int32) | weight.zeros
    scales = scales.repeat_interleave(math.ceil(weight.group_size / group), dim=1)
    scales = _pad_to(scales, rows, inputs // group).reshape(panels, SUBPANELS, SUBPANEL_ROWS, tiles, -1)
    packed[..., code_words:] = scales.permute(0, 3, 1, 4, 2).flatten(3)
    return settle(packed.flatten())


def settle(packed: Tensor) -> Tensor:
    """Waits for writes of packed weights, which a matmul reads before the kernel ahead of it has ended."""
    if packed.is_cuda and not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(packed.device).synchronize()
    return packed


def unpack(weight: PackedWeight) -> QuantizedWeight:
    words, spec, shape = weight
    panels, tiles = _panels_and_tiles(shape)
    rows = panels * PANEL_ROWS
    subpanels, code_words = words.view(panels, tiles, SUBPANELS, -1), _code_words(spec.bits)

    q = words.new_empty((rows, tiles * TILE_INPUTS), dtype=torch.uint8)
    step = max(1, SLAB_CODES // q[:PANEL_ROWS].numel())
    for slab, codes in zip(subpanels.split(step), q.split(step * PANEL_ROWS), strict=True):
        halves = slab[..., :code_words].reshape(-1, spec.bits, WARP_LANES)
        runs = (halves[:, run].reshape(len(halves), WARP_LANES, -1) for run in _runs(spec.bits))
        pairs = torch.stack([*from_lanes([word for run in runs for word in run.unbind(2)], LANE_BITS)])
        pairs = pairs.view(4, 2, 2, -1, tiles, SUBPANELS, 2, 8, 4).permute(_ORDER_INVERSE)
        codes.copy_(pairs.reshape(len(codes), -1).view(torch.int16))

    scales = subpanels[..., code_words:].unflatten(3, (-1, SUBPANEL_ROWS)).permute(0, 2, 4, 1, 3).reshape(rows, -1)
    repeats = math.ceil(spec.group_size / tile_group(spec, shape))
    scales = scales[: shape.outputs, ::repeats][:, : spec.groups(shape.inputs)].contiguous()
    zeros, scales = (scales & ZERO_MASK).to(torch.uint8), (scales & ~ZERO_MASK).view(torch.float32)
    return QuantizedWeight(q[: shape.outputs, : shape.inputs], zeros, scales, bits=spec.bits)


def kernel(
    device: torch.device, dtype: torch.dtype, spec: WeightSpec, shape: Shape, plan: int = FASTEST
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """The launcher for one shape of weight. It takes checked arguments, and a contiguous `x`."""
    launch = launcher("w4a16", CudaMatmul, device, dtype, plan, refusal=_too_large)
    (outputs, inputs), group, bfloat16 = _launch_shape(shape), tile_group(spec, shape), dtype is torch.bfloat16
    bits = spec.bits

    def run(x: Tensor, words: Tensor, bias: Tensor | None) -> Tensor:
        if x.data_ptr() % VECTOR_BYTES:
            x = x.clone()
        y, tokens = new_outputs(x, outputs)
        scratch = None
        while tokens and (
            missing_bytes := launch(
                x=x,
                weight=words,
                bias=bias,
                y=y,
                tokens=tokens,
                outputs=outputs,
                inputs=inputs,
                bits=bits,
                group=group,
                bfloat16=bfloat16,
                scratch=scratch,
            )
        ):
            scratch = x.new_empty(missing_bytes, dtype=torch.uint8)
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
        bits=spec.bits,
        group=tile_group(spec, shape),
        bfloat16=False,
        scratch=None,
    )


def tile_group(spec: WeightSpec, shape: Shape) -> int:
    """The group size within a K tile: 32, 64 or 128. A longer group is stored as several with the same scale."""
    return TILE_INPUTS if spec.group_size == shape.inputs else math.gcd(spec.group_size, TILE_INPUTS)


def _code_words(bits: int) -> int:
    """In one K tile of a subpanel."""
    return SUBPANEL_ROWS * TILE_INPUTS * bits // 32


def _runs(bits: int) -> list[slice]:
    """The words that a lane loads at once: four at a time, then two, then one."""
    bounds = sorted({*range(0, bits, 4), bits // 2 * 2, bits})
    return [slice(*pair) for pair in pairwise(bounds)]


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
