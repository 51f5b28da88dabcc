"""The W4A16 matmul on the CPU. awq_cpu/gemm/layout.h describes the packed weight."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from awq.formats.plain import QuantizedWeight
from awq.ops.cpu_structs import CpuMatmul
from awq.ops.cpu_support import DTYPES, dtype_number, extension, launcher, on_huge_pages
from awq.ops.dispatch import new_outputs
from awq.ops.w4a16.lanes import from_lanes, to_lanes
from awq.ops.w4a16.weight import ZERO_MASK, PackedWeight
from awq.quant.spec import Shape, WeightSpec

__all__ = ["DTYPES", "kernel", "pack", "packed_size", "unpack"]

_PANEL = 16  # outputs that are stored side by side
_CHUNK = 32  # a group's inputs are padded to a multiple of this
_QUADS = 8  # in a chunk; each is four codes, in the bytes of a word
_SLAB_WORDS = 1 << 17  # converted at a time, so that the temporaries are small and stay in cache

_launch = launcher(CpuMatmul)


def packed_size(spec: WeightSpec, shape: Shape) -> int:
    """The number of int32 words in the packed weight."""
    return _packed_shape(spec, shape).numel()


def pack(weight: QuantizedWeight) -> Tensor:
    """The packed words of a weight whose scales are fp16 or bf16."""
    bits = weight.bits
    packed = on_huge_pages(weight.q.new_empty(_packed_shape(weight.spec, weight.shape), dtype=torch.int32))
    for rows, slab in _slabs(packed):
        panels, _, groups, lines = slab.shape
        headers = weight.scales[rows].float().view(torch.int32) & ~ZERO_MASK | weight.zeros[rows]
        slab[..., 0] = _padded(headers, panels * _PANEL, groups).view(panels, _PANEL, groups)
        codes = _padded(weight.q[rows], panels * _PANEL, groups * (lines - 1) // bits * _CHUNK)
        quads = codes.view(torch.int32).view(panels, _PANEL, groups, -1, _QUADS)
        for line, words in enumerate(to_lanes(quads.unbind(-1), bits)):
            slab[..., 1 + line :: bits] = words
    return packed.view(-1)


def unpack(weight: PackedWeight) -> QuantizedWeight:
    """The weight that `pack` was given, with its scales in fp32."""
    (outputs, inputs), bits = weight.shape, weight.spec.bits
    packed = weight.words.view(_packed_shape(weight.spec, weight.shape))
    q = packed.new_empty((outputs, inputs), dtype=torch.uint8)
    for rows, slab in _slabs(packed):
        words = slab[..., 1:].reshape(len(slab) * _PANEL, -1, bits)
        codes = torch.stack([*from_lanes(words.unbind(-1), _QUADS)], dim=-1).flatten(1).view(torch.uint8)
        q[rows] = codes[: outputs - rows.start, :inputs]
    headers = packed[:, :, 0].transpose(1, 2).flatten(0, 1)[:outputs].contiguous()
    return QuantizedWeight(
        q, (headers & ZERO_MASK).to(torch.uint8), (headers & ~ZERO_MASK).view(torch.float32), bits=bits
    )


def kernel(
    device: torch.device, dtype: torch.dtype, spec: WeightSpec, shape: Shape, rounds_inputs: bool = False
) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """The launcher for one shape of weight. It takes checked arguments, and a contiguous `x`."""
    (outputs, inputs), bits, group_size, number = shape, spec.bits, spec.group_size, dtype_number(dtype)
    extension()  # a missing one is reported here, where the caller can still take the slow path

    def run(x: Tensor, words: Tensor, bias: Tensor | None) -> Tensor:
        y, tokens = new_outputs(x, outputs)
        if tokens:
            _launch(
                x=x,
                weight=words,
                bias=bias,
                y=y,
                tokens=tokens,
                outputs=outputs,
                inputs=inputs,
                bits=bits,
                group_size=group_size,
                dtype=number,
                rounds_inputs=rounds_inputs,
            )
        return y

    return run


def _packed_shape(spec: WeightSpec, shape: Shape) -> torch.Size:
    """The words' axes: panels, groups, lines (one of scales and zeros, then the codes), and a panel's outputs."""
    code_lines = -(-spec.group_size // _CHUNK) * spec.bits
    return torch.Size((-(-shape.outputs // _PANEL), spec.groups(shape.inputs), 1 + code_lines, _PANEL))


def _slabs(packed: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A few panels at a time: their rows of the weight, and their words as [panels, outputs, groups, lines]."""
    step = max(1, _SLAB_WORDS // packed[0].numel())
    for first in range(0, len(packed), step):
        yield slice(first * _PANEL, (first + step) * _PANEL), packed[first : first + step].permute(0, 3, 1, 2)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """A contiguous, aligned copy, filled out with zeros."""
    padded = matrix.new_zeros((rows, columns))
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded
