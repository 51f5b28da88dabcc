"""Quantizing a model that is loaded, in place."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from awq.config import QuantConfig
from awq.corpus import Corpus
from awq.formats import FORMATS, Format
from awq.formats.plain import QuantizedWeight
from awq.models.checkpoint import Checkpoint
from awq.models.install import install
from awq.models.tree import is_within, replace, working_copy
from awq.progress import progress
from awq.quantize import verdict
from awq.quantize.calibration import Samples
from awq.quantize.loop import CPU, Loop, Request, Streams
from awq.quantize.source import InMemory
from awq.quantize.summary import Summary
from awq.quantize.workers import Workers


class Result(NamedTuple):
    config: QuantConfig  # with the group size that was chosen
    samples: Samples
    summary: Summary | None  # None if only scales were folded


class _Packed(NamedTuple):
    parts: dict[str, Tensor]
    group_size: int


def quantize_model(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    get_tokenizer: Callable[[], PreTrainedTokenizerBase],
    text: Corpus | Samples | None,
    request: Request,
    device: torch.device,
) -> Result:
    """If this fails, the model is left as it was. With no `text`, it writes its own."""
    loop = Loop(model, InMemory(model), request, Workers(device))
    loop.check()
    samples = text if isinstance(text, Samples) else loop.draw_samples(get_tokenizer, text, loop.effort.written_share)
    loop.start(samples)

    format = FORMATS[loop.plan.config.format]
    packed: dict[str, _Packed] = {}  # half the size of the plain form
    parameters: dict[str, Tensor] = {}
    records = []
    with progress("Quantizing", len(loop.blocks), "block") as bar:
        for index in range(len(loop.blocks)):
            block = loop.solve(index)
            packed |= {name: _pack(weight, format, device) for name, weight in block.weights.items()}
            parameters |= block.parameters
            records.append(block.record)
            del block  # before the next is copied
            bar.update()
    held_out = [Streams(batch.original, batch.quantized) for batch in loop.batches if batch.held_out]
    loop.batches.clear()

    def changed(target: PreTrainedModel) -> PreTrainedModel:
        homes = {name: next(target.get_submodule(name).parameters()).device for name in loop.blocks}

        def read(layer: str) -> QuantizedWeight:
            home = next(homes[name] for name in homes if is_within(layer, name))
            parts, group_size = packed[layer]
            return format.unpack({part: tensor.to(home) for part, tensor in parts.items()}, group_size)

        for name, tensor in parameters.items():
            old = target.get_parameter(name)
            replace(target, name, nn.Parameter(tensor.to(old), old.requires_grad))
        install(target, list(packed), read, loop.plan.config.format)
        return target

    summary = None
    if not request.scale_only:
        evaluation = loop.judge(samples, held_out, lambda: InMemory(changed(working_copy(model, CPU, None))))
        summary = loop.summarize(checkpoint, samples, evaluation, records)
        verdict.announce(summary)
    changed(model)
    return Result(loop.plan.config, samples, summary)


def _pack(weight: QuantizedWeight, format: Format, device: torch.device) -> _Packed:
    return _Packed({part: tensor.cpu() for part, tensor in format.pack(weight.to(device)).items()}, weight.group_size)
