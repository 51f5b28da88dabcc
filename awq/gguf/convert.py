"""From a quantized checkpoint to a GGUF file, in types that hold its codes, so that nothing is rounded again."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from awq.checkpoint.reader import Checkpoint
from awq.errors import CheckpointError
from awq.formats.blocks import BlockWeight
from awq.formats.plain import QuantizedWeight
from awq.gguf.description import check_weights, describe
from awq.gguf.output import STAGED_FILE, GgufOutput
from awq.gguf.writer import dense_bytes, overhead_bytes, write_gguf
from awq.hf.export.convert import settings_to_convert
from awq.hf.export.target import dividing_activation
from awq.hf.skeleton import build_skeleton, stated_dtype
from awq.hf.weights import Weights
from awq.ops.cpu_support import trim_heap
from awq.quant.blocks import SMALL_BLOCK, TYPES, BlockSpec
from awq.support.messages import get_logger
from awq.support.progress import progress

logger = get_logger(__name__)

HOLDERS = {2: "Q4_1", 3: "Q4_1", 4: "Q4_1", 5: "Q5_1", 6: "Q8_0", 7: "Q8_0", 8: "Q8_0"}  # by bits
MAX_SCALE_ERROR = 2.0**-10  # of a layer's largest scale; the type of a checkpoint's may be finer or wider than fp16


def convert_to_gguf(source: Checkpoint, output: GgufOutput) -> int:
    """Returns the file's size."""
    settings_to_convert(source)
    if source.adapter:
        raise _refusal(source.name, "an adapter lies beside its weights")
    if not source.has_weights_at_hand():  # refuse before any long download
        describe(source, build_skeleton(source, stated_dtype(source)))
    model = build_skeleton(source, source.stored_dtype())
    description, weights = describe(source, model), Weights(source, model)
    check_weights(description, model, weights)
    if name := dividing_activation(weights):
        raise _refusal(source.name, f"it divides an activation by {name}.scales")
    specs = {name: TYPES[HOLDERS[spec.bits]] for name, spec in weights.specs.items()}
    size = overhead_bytes(description)
    for slot in description.slots:
        packed = sum(specs[name].nbytes(weights.layers[name]) for name in slot.layers if name in specs)
        size += packed or dense_bytes(slot)
    output.require_space(size)
    for warning in description.warnings:
        logger.warning("%s", warning)

    def read(key: str) -> Tensor:
        """A router may be quantized, and llama.cpp takes it in fp32."""
        layer = key.removesuffix(".weight")
        return weights.read_layer(layer).dequantize() if layer in specs else weights.read(key)

    def tensors() -> Iterator[Tensor]:
        with progress("Converting", len(description.slots), "tensor") as bar:
            for slot in description.slots:
                yield slot.arrange(
                    specs, lambda name: as_blocks(name, weights.read_layer(name), specs[name]).pack(), read
                )
                trim_heap()
                bar.update()

    with output.staged() as folder:
        return write_gguf(folder / STAGED_FILE, description, None, specs, tensors())


def as_blocks(name: str, weight: QuantizedWeight, spec: BlockSpec) -> BlockWeight:
    """Each block repeats its group's scale. Its minimum is the zero point times that, to fp16's precision."""
    if weight.transform is not None:
        raise _refusal(name, "its weights are for transformed inputs")
    if not weight.is_in_order:
        raise _refusal(name, "it has activation order, where a group's inputs are not neighbours")
    if weight.group_size % SMALL_BLOCK:
        raise _refusal(name, f"blocks of {SMALL_BLOCK} don't divide its groups of {weight.group_size}")
    zeros, exact = (
        each.repeat_interleave(weight.group_size // SMALL_BLOCK, 1) for each in (weight.zeros, weight.scales.float())
    )
    q, scales = weight.q, exact.half()
    minimums = (zeros * scales.float()).half()
    if spec.symmetric:
        codes = (q.unflatten(1, (-1, SMALL_BLOCK)).short() - zeros[..., None]).flatten(1) + spec.zero
        if codes.min() < 0 or codes.max() > spec.max_code:
            raise _refusal(name, f"its codes reach further from their zero points than {spec.name}'s")
        q, minimums = codes.to(torch.uint8), torch.zeros_like(scales)
    is_close = (scales - exact).abs().max() <= MAX_SCALE_ERROR * exact.abs().max()
    if not (is_close and math.isfinite(minimums.abs().max())):
        raise _refusal(name, "its scales don't fit fp16")
    return BlockWeight(spec, q, scales, minimums, torch.ones(*scales.shape, 2, dtype=torch.int8))


def _refusal(what: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"Can't convert {what} to GGUF without rounding again: {reason}. "
        "Give the original model to `awq quantize MODEL OUT.gguf`."
    )
