"""GGUF's types of tensor, which store a row in blocks of 32 or 256 weights."""

from dataclasses import dataclass

from awq.quant.spec import Shape, WeightSpec

SMALL_BLOCK, SUPER_BLOCK = 32, 256
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True, kw_only=True)
class BlockSpec(WeightSpec):
    """`w = scale * (level - zero) - minimum`, where a level is a code, or that code's entry in a table.

    A block has an fp16 scale, and unless it is symmetric an fp16 minimum. A super-block holds several groups, each of
    which has whole multiples of those two.
    """

    name: str
    block_size: int
    block_bytes: int
    max_multiple: int = 1  # a symmetric super-block's multiples may be negative too
    table: tuple[int, ...] | None = None

    @property
    def max_code(self) -> int:
        return min(super().max_code, 254)  # Q8_0 stays within 127 either way, as llama.cpp's own files do

    @property
    def zero(self) -> int:
        return (self.max_code + 1) // 2 if self.symmetric and self.table is None else 0

    @property
    def is_super(self) -> bool:
        return self.block_size == SUPER_BLOCK

    def divides(self, shape: Shape) -> bool:
        return shape.inputs % self.block_size == 0

    def nbytes(self, shape: Shape) -> int:
        return shape.outputs * shape.inputs // self.block_size * self.block_bytes


TYPES = {
    name: BlockSpec(
        group_size,
        bits,
        symmetric,
        name=name,
        block_size=SMALL_BLOCK if max_multiple == 1 else SUPER_BLOCK,
        block_bytes=block_bytes,
        max_multiple=max_multiple,
        table=IQ4_LEVELS if name.startswith("IQ4") else None,
    )
    for name, bits, group_size, symmetric, max_multiple, block_bytes in (
        ("Q2_K", 2, 16, False, 15, 84),
        ("Q3_K", 3, 16, True, 31, 110),
        ("IQ4_XS", 4, 32, True, 31, 136),
        ("Q4_K", 4, 32, False, 63, 144),
        ("IQ4_NL", 4, 32, True, 1, 18),
        ("Q4_0", 4, 32, True, 1, 18),
        ("Q4_1", 4, 32, False, 1, 20),
        ("Q5_K", 5, 32, False, 63, 176),
        ("Q5_0", 5, 32, True, 1, 22),
        ("Q5_1", 5, 32, False, 1, 24),
        ("Q6_K", 6, 16, True, 127, 210),
        ("Q8_0", 8, 32, True, 1, 34),
    )
}
