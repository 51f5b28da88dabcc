"""A weight of one of GGUF's types: its plain form, and the bytes of its blocks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from awq.quant.block_grid import BlockGrid
from awq.quant.blocks import BlockSpec
from awq.quant.spec import Shape


@dataclass(frozen=True)
class BlockWeight:
    """A matrix of N outputs by K inputs, with B blocks and G groups in a row. `BlockSpec` gives its values."""

    spec: BlockSpec
    q: Tensor  # uint8 [N, K]
    scales: Tensor  # fp16 [N, B]
    minimums: Tensor  # fp16 [N, B]; zeros if it is symmetric
    multiples: Tensor  # int8 [N, G, 2], of its block's scale and minimum; ones outside a super-block

    @property
    def shape(self) -> Shape:
        return Shape(*self.q.shape)

    def to(self, device: torch.device | str) -> "BlockWeight":
        return BlockWeight(
            self.spec, *(each.to(device) for each in (self.q, self.scales, self.minimums, self.multiples))
        )

    def rescaled(self, factors: Tensor) -> "BlockWeight":
        """With each block multiplied by its factor [N, B or 1], as nearly as fp16 allows."""
        scales = BlockGrid(self.spec).as_stored(self.scales * factors)
        return replace(self, scales=scales, minimums=(self.minimums * factors).to(scales.dtype))

    def dequantize(self) -> Tensor:
        """The dense [N, K] weight in fp32, to the bit as llama.cpp computes it."""
        spec, own = self.spec, torch.stack([self.scales, self.minimums], 2).float()
        scales, minimums = (own.repeat_interleave(spec.block_size // spec.group_size, 1) * self.multiples).split(1, 2)
        groups = self.q.unflatten(1, (-1, spec.group_size))
        return BlockGrid(spec).dequantize(groups, scales.new_tensor(spec.zero), scales).sub_(minimums).flatten(1)

    def pack(self) -> Tensor:
        """The rows as a file holds them: uint8 [N, B * block_bytes]."""
        return torch.cat(self._fields(), 2).flatten(1)

    def _fields(self) -> list[Tensor]:
        """The fields of ggml's struct for this type, in order, each as bytes [N, B, *]."""
        blocks = self.scales.shape[1]
        q, multiples = self.q.unflatten(1, (blocks, -1)), self.multiples.view(torch.uint8).unflatten(1, (blocks, -1))
        scale, minimum = _bytes(self.scales), _bytes(self.minimums)
        signed = multiples[..., 0] + 32  # wraps to 0 .. 63
        match self.spec.name:
            case "Q4_0" | "IQ4_NL":
                return [scale, _woven(q, 4, 16)]
            case "Q4_1":
                return [scale, _bytes(-self.minimums), _woven(q, 4, 16)]
            case "Q5_0":
                return [scale, _woven(q >> 4, 1, 1), _woven(q, 4, 16)]
            case "Q5_1":
                return [scale, _bytes(-self.minimums), _woven(q >> 4, 1, 1), _woven(q, 4, 16)]
            case "Q8_0":
                return [scale, q - self.spec.zero]  # wraps to the int8
            case "Q2_K":
                return [_woven(multiples.flatten(2), 4, 1), _woven(q, 2, 32), scale, minimum]
            case "Q3_K":
                return [_woven(q >> 2, 1, 32), _woven(q, 2, 32), _woven(signed, 4, 8), _woven(signed >> 4, 2, 4), scale]
            case "Q4_K":
                return [scale, minimum, *_six_bit_pairs(multiples), _woven(q, 4, 32)]
            case "Q5_K":
                return [scale, minimum, *_six_bit_pairs(multiples), _woven(q >> 4, 1, 32), _woven(q, 4, 32)]
            case "Q6_K":
                return [_woven(q, 4, 64), _woven(q >> 4, 2, 32), multiples[..., 0], scale]
        assert self.spec.name == "IQ4_XS"
        return [scale, _woven(signed >> 4, 2, 1), _woven(signed, 4, 1), _woven(q, 4, 16)]


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().flatten().view(torch.uint8).view(*values.shape, -1)


def _woven(values: Tensor, bits: int, run: int) -> Tensor:
    """The low `bits` of uint8 values. A `run` of them fills the lowest bits of as many bytes, the next run the next."""
    runs = (values & (2**bits - 1)).unflatten(2, (-1, 8 // bits, run))
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    return (runs << shifts[:, None]).sum(3, dtype=torch.uint8).flatten(2)


def _six_bit_pairs(multiples: Tensor) -> list[Tensor]:
    """Twelve bytes for [N, B, 8, 2]. The first four groups' six bits each share a byte with two of a later group's."""
    first, last = multiples.chunk(2, 2)
    return [(first | last >> 4 << 6).mT.flatten(2), _woven(last.flatten(2), 4, 1)]
