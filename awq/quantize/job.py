"""One model with one set of options: its plan, its samples, and the solving of one block at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from awq.checkpoint.reader import Checkpoint
from awq.corpus import Corpus
from awq.formats.plain import QuantizedWeight
from awq.hf.devices import CPU
from awq.hf.text.tokens import fit_length
from awq.hf.tree import is_within, working_copy
from awq.quantize import calibration
from awq.quantize.calibration import Samples
from awq.quantize.options import EFFORTS, SCALES_ONLY, Options
from awq.quantize.plan import make_plan
from awq.quantize.run.distributed import Workers
from awq.quantize.run.source import Source, load_writer
from awq.quantize.solve.block import solve_block
from awq.quantize.solve.precision import exact_fp32
from awq.quantize.solve.streams import CalibrationBatch
from awq.quantize.trace.blocks import find_blocks, with_linear_layers
from awq.quantize.trace.chain import BlockChain, Call
from awq.quantize.trace.structure import find_structure, probing_copy


@dataclass(frozen=True)
class BlockRecord:
    """What became of a block's layers, by their full names."""

    errors: dict[str, tuple[float, float | None]]  # ours, and round-to-nearest's
    skipped: dict[str, str]  # beyond the plan's, with the reason
    thin_experts: dict[str, int]
    unscaled: list[str]
    past_float16: list[str]


class FinishedBlock(NamedTuple):
    """A quantized block, on the CPU and by full names."""

    name: str
    original: nn.Module
    weights: dict[str, QuantizedWeight]
    parameters: dict[str, Tensor]  # those that stay dense and have changed
    record: BlockRecord


class _Probed(NamedTuple):
    chain: BlockChain
    noise: Tensor
    calls: list[Call]


class Job:
    """`model` gives the shapes and may be a skeleton, and the weights come from `source`. Neither is changed."""

    def __init__(
        self, checkpoint: Checkpoint, model: PreTrainedModel, source: Source, options: Options, workers: Workers
    ) -> None:
        self.checkpoint, self.model, self.source = checkpoint, model, source
        self.options, self.workers, self.device = options, workers, workers.device
        self.plan = make_plan(model, options)
        self.effort = EFFORTS[options.effort]
        default = calibration.DEFAULT_SAMPLES[self.device.type]
        self.sample_count = default if options.samples is None else options.samples
        self.length = fit_length(model.config, self.sample_count, options.length)

    def blocks(self) -> list[str]:
        """The blocks that text passes through. Finding them runs the model once, so what can't work fails here."""
        return list(self._probed.chain.blocks)

    def draw_samples(
        self, get_tokenizer: Callable[[], PreTrainedTokenizerBase], corpus: Corpus | None, share: float
    ) -> Samples:
        """The model writes `share` more samples for each of the corpus, and all of them if there is none."""
        self.blocks()  # a model that can't be quantized is refused before it writes for minutes
        writer = partial(load_writer, self.model, self.source, self.device)
        with self.exactly():
            return calibration.prepare(self.model, get_tokenizer, corpus, self.sample_count, self.length, writer, share)

    def embed(self, samples: Samples) -> list[CalibrationBatch]:
        """This worker's batches, as they enter the first block. It has every `size`th, from its rank on."""
        everything = [*((ids, False) for ids in samples.batches), *((ids, True) for ids in samples.held_out)]
        chain, batches = self.runnable_chain(), []
        with self.exactly():
            for input_ids, held_out in everything[self.workers.rank :: self.workers.size]:
                hidden, calls = chain.record(input_ids)
                batches.append(CalibrationBatch(hidden, hidden, calls, held_out))
        return batches

    def solve(self, index: int, batches: list[CalibrationBatch]) -> FinishedBlock:
        """Quantize a block, and move the batches past it."""
        name, (_, noise, calls) = self.blocks()[index], self._probed
        original = self.source.load(name, CPU)
        block = with_linear_layers(working_copy(original, CPU, None))
        wanted, fixed = (_within(name, names) for names in (self.plan.units, self.plan.fixed))
        with self.exactly():
            structure = find_structure(block, noise.to(self.device), calls[index].to(self.device), wanted, fixed)
        effort = SCALES_ONLY if self.options.scale_only else self.effort
        solved = solve_block(name, index, block, structure, batches, self.plan.config.spec, effort, self.workers)
        record = BlockRecord(
            {f"{name}.{layer}": error for layer, error in solved.errors.items()},
            {f"{name}.{layer}": reason for layer, reason in structure.refused.items()},
            {f"{name}.{expert}": tokens for expert, tokens in solved.thin_experts.items()},
            [layer for stage in structure.stages if stage.fold is None for layer in stage.layers],
            [f"{name}.{layer}" for layer in solved.past_float16],
        )
        transposed = {f"{layer}.weight" for layer, module in original.named_modules() if isinstance(module, Conv1D)}
        parameters = {
            f"{name}.{key}": tensor.T.contiguous() if key in transposed else tensor
            for key, tensor in solved.parameters.items()
        }
        weights = {f"{name}.{layer}": weight for layer, weight in solved.weights.items()}
        return FinishedBlock(name, original, weights, parameters, record)

    def pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """A layer's tensors in the plan's format, packed on the device and returned on the CPU."""
        return {part: tensor.cpu() for part, tensor in self.plan.config.format.pack(weight.to(self.device)).items()}

    @property
    def is_plain_chain(self) -> bool:
        """Whether hidden states are all that goes from block to block, and from the last to the head."""
        return self._probed.chain.is_plain

    def runnable_chain(self) -> BlockChain:
        """The chain with its embedding and head. Those can outweigh several blocks, so don't keep it."""
        return self._probed.chain.on(self._load_trunk())

    @contextmanager
    def exactly(self) -> Iterator[None]:
        with torch.no_grad(), exact_fp32(), torch.autocast(self.device.type, enabled=False):
            yield

    @cached_property
    def _probed(self) -> _Probed:
        with self.exactly():
            chain = BlockChain(self._load_trunk(), partial(_runnable_block, self.source, self.device))
            return _Probed(chain.on(self.model), *chain.probe())

    def _load_trunk(self) -> PreTrainedModel:
        """All of the model but its blocks."""
        return self.source.load("", self.device, torch.float32, without=list(find_blocks(self.model)))


def _runnable_block(source: Source, device: torch.device, name: str) -> nn.Module:
    return probing_copy(source.load(name, CPU), device)


def _within(block: str, names: Iterable[str]) -> list[str]:
    return [name.removeprefix(f"{block}.") for name in names if is_within(name, block)]
