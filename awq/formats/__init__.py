"""The checkpoint formats. Each reads and writes its own config, and converts layers to and from the plain form."""

from collections.abc import Collection

from awq.formats.base import Format
from awq.formats.compressed import Compressed
from awq.formats.gemm import Gemm
from awq.formats.gemv import Gemv
from awq.formats.gemv_fast import GemvFast
from awq.formats.gptq import GptqFormat
from awq.formats.transformed import Transformed
from awq.quant.choices import AWQ, GPTQ, PER_CHANNEL
from awq.quant.packing import CODE_BITS
from awq.quant.spec import Shape, WeightSpec

GEMM, GEMV, GEMV_FAST, COMPRESSED, TRANSFORMED = Gemm(), Gemv(), GemvFast(), Compressed(), Transformed()
FORMATS = (GEMM, GEMV, GEMV_FAST, COMPRESSED, TRANSFORMED, GptqFormat())
PART_NAMES = frozenset(name for format in FORMATS for name in format.layout(WeightSpec(PER_CHANNEL), Shape(1, 1)))


def output_format(spec: WeightSpec, choice: str | None = None, others: Collection[WeightSpec] = ()) -> Format:
    """The format that stores `spec` and the `others`, for a value of --format. With none, it is AWQ's if that can."""
    if spec.input_bits:
        return TRANSFORMED
    if choice == GPTQ:
        return GptqFormat.holding([spec, *others])
    return GEMM if choice == AWQ or (choice is None and spec.bits == CODE_BITS) else COMPRESSED
