"""The checkpoint formats. Each reads and writes its own config, and converts layers to and from the plain form."""

from awq.formats.base import Format
from awq.formats.compressed import Compressed
from awq.formats.gemm import Gemm
from awq.formats.gemv import Gemv
from awq.formats.gemv_fast import GemvFast
from awq.formats.transformed import Transformed
from awq.quant.choices import AWQ, PER_CHANNEL
from awq.quant.packing import CODE_BITS
from awq.quant.spec import Shape, WeightSpec

GEMM, GEMV, GEMV_FAST, COMPRESSED, TRANSFORMED = FORMATS = (Gemm(), Gemv(), GemvFast(), Compressed(), Transformed())
PART_NAMES = frozenset(name for format in FORMATS for name in format.layout(WeightSpec(PER_CHANNEL), Shape(1, 1)))


def output_format(spec: WeightSpec, choice: str | None = None) -> Format:
    """The format that stores `spec`, for a value of --format. With none, it is AWQ's if that can."""
    if spec.input_bits:
        return TRANSFORMED
    return GEMM if choice == AWQ or (choice is None and spec.bits == CODE_BITS) else COMPRESSED
