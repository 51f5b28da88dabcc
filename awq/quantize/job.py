"""One model with one set of options: its plan, its samples, and the solving of one block at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from awq.checkpoint.reader import Checkpoint
from awq.corpus import Corpus
from awq.formats.blocks import BlockWeight
from awq.formats.plain import QuantizedWeight
from awq.gguf.reader import dequantized
from awq.hf.devices import CPU
from awq.hf.tasks import Extra
from awq.hf.text.tokens import fit_length
from awq.hf.tree import is_within, set_parameter, working_copy
from awq.quant.blocks import BlockSpec
from awq.quantize import calibration
from awq.quantize.calibration import Samples
from awq.quantize.inputs.draw import Drawing
from awq.quantize.options import EFFORTS, SCALES_ONLY, Options
from awq.quantize.planner import plan_for
from awq.quantize.run.distributed import Workers
from awq.quantize.run.source import Source, load_writer
from awq.quantize.serving import objections
from awq.quantize.solve.block import solve_block
from awq.quantize.solve.codes import RoundedWeight
from awq.quantize.solve.precision import exact_fp32
from awq.quantize.solve.sensitivity import Sensitivity
from awq.quantize.solve.streams import CalibrationBatch
from awq.quantize.trace.blocks import find_blocks, with_linear_layers
from awq.quantize.trace.chain import BlockChain, Call, noise_like, start_of
from awq.quantize.trace.ends import refused_ends
from awq.quantize.trace.structure import Structure, find_structure, probing_copy
from awq.quantize.units import require_worthwhile
from awq.support.messages import get_logger

logger = get_logger(__name__)

BLOCKS = "blocks"  # the one tensor of a layer in GGUF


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
    weights: dict[str, RoundedWeight]
    parameters: dict[str, Tensor]  # those that stay dense and have changed
    record: BlockRecord


class _Probed(NamedTuple):
    chain: BlockChain
    noise: Tensor
    calls: list[Call]


class Job:
    """`model` gives the shapes and may be a skeleton, and the weights come from `source`. Neither is changed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: PreTrainedModel,
        source: Source,
        options: Options,
        workers: Workers,
        carried: Mapping[str, Any] | None = None,
    ) -> None:
        self.checkpoint, self.model, self.source = checkpoint, model, source
        self.options, self.workers, self.device = options, workers, workers.device
        self.plan = plan_for(checkpoint, model, options, carried)
        self.effort = options.adapted(EFFORTS[options.effort])
        default = calibration.DEFAULT_SAMPLES[self.device.type]
        self.sample_count = default if options.samples is None else options.samples
        self.length = fit_length(model.config, self.sample_count, options.length)
        for objection in objections(model, self.plan) if workers.is_first else ():
            logger.warning("%s", objection)
        self.ends: dict[str, dict[str, Tensor]] = {}  # once they are quantized: their tensors in the plan's format
        self._structures: dict[int, Structure] = {}

    def blocks(self) -> list[str]:
        """The blocks that text passes through. Finding them runs the model once, so what can't work fails here."""
        return list(self._probed.chain.blocks)

    def draw_samples(
        self, get_tokenizer: Callable[[], PreTrainedTokenizerBase], corpus: Corpus | None, writes: bool
    ) -> Samples:
        """With `writes`, the model writes more samples beside those of the corpus. With no corpus, it writes all."""
        self._require_worthwhile()  # before the model writes for minutes
        drawing = Drawing(
            self.checkpoint, self.model, cache(get_tokenizer), self.writer, self.sample_count, self.length
        )
        # Blocks that run only on images are no part of the chain, which images therefore can't pass.
        takes_images = len(self.blocks()) == len(find_blocks(self.model))
        with self.exactly():
            return drawing.samples(corpus, writes, takes_images)

    def writer(self) -> PreTrainedModel:
        """A copy of the model that can write text."""
        return load_writer(self.model, self.source, self.device)

    def embed(self, inputs: Iterable[tuple[Tensor, bool]], extras: Sequence[Extra] = ()) -> list[CalibrationBatch]:
        """Batches as they enter the first block, from their token ids and whether they are held out."""
        chain, batches = self.runnable_chain(), []
        with self.exactly():
            given = [(*each, extra) for each, extra in zip(inputs, extras or repeat({}), strict=False)]
            recorded = [chain.record(input_ids, extra) for input_ids, _, extra in given]
            rounded = self.with_quantized_ends(chain) if self.plan.ends.embedding in self.ends else None
            for (input_ids, held_out, extra), (hidden, calls) in zip(given, recorded, strict=True):
                quantized = hidden if rounded is None else rounded.first_input(input_ids, extra)
                batches.append(CalibrationBatch(hidden, quantized, calls, held_out))
        return batches

    def open_block(self, index: int) -> tuple[nn.Module, nn.Module, Structure]:
        """A block on the host: as it is, with `nn.Linear` for all its linear layers, and its structure."""
        name, (_, noise, calls) = self.blocks()[index], self._probed
        original = self.source.load(name, CPU)
        block = with_linear_layers(working_copy(original, CPU, None))
        if index not in self._structures:
            wanted, fixed = (_within(name, names) for names in (self.plan.units, self.plan.fixed))
            with self.exactly():
                call, noise = calls[index].to(self.device), noise_like(start_of(calls[: index + 1], noise))
                self._structures[index] = find_structure(block, noise.to(self.device), call, wanted, fixed)
        return original, block, self._structures[index]

    def solve(self, index: int, batches: list[CalibrationBatch], sensitivity: Sensitivity | None) -> FinishedBlock:
        """Quantize a block, and move the batches past it."""
        name, (original, block, structure) = self.blocks()[index], self.open_block(index)
        specs = {unit: self.plan.spec(f"{name}.{unit}") for unit in _within(name, self.plan.units)}
        effort = SCALES_ONLY if self.options.scale_only else self.effort
        for batch in batches:
            batch.enter(index)
        solved = solve_block(name, index, block, structure, batches, specs, effort, self.workers, sensitivity)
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

    def pack(self, weight: RoundedWeight) -> dict[str, Tensor]:
        """A layer's tensors in the plan's format, packed on the device and returned on the CPU."""
        weight = weight.to(self.device)
        parts = {BLOCKS: weight.pack()} if isinstance(weight, BlockWeight) else self.plan.config.format.pack(weight)
        return {part: tensor.cpu() for part, tensor in parts.items()}

    @property
    def is_plain_chain(self) -> bool:
        """Whether hidden states are all that goes from block to block, and from the last to the head."""
        return self._probed.chain.is_plain

    def runnable_chain(self) -> BlockChain:
        """The chain with its embedding and head. Those can outweigh several blocks, so don't keep it."""
        return self._probed.chain.on(self._load_trunk())

    def quantized_end(self, name: str, device: torch.device) -> QuantizedWeight:
        tensors = {part: tensor.to(device) for part, tensor in self.ends[name].items()}
        return self.plan.config.format.unpack(tensors, self.plan.spec(name))

    def with_quantized_ends(self, chain: BlockChain) -> BlockChain:
        """A copy of a runnable chain, whose ends have the values that they were rounded to."""
        trunk, (embedding, head, are_tied) = working_copy(chain.model, None, None), self.plan.ends
        for name in self.ends:
            if isinstance(spec := self.plan.spec(name), BlockSpec):
                weight = dequantized(self.ends[name][BLOCKS].numpy(), spec.name).to(self.device)
            else:
                weight = self.quantized_end(name, self.device).dequantize()
            set_parameter(trunk, f"{name}.weight", weight)
        if are_tied:
            set_parameter(trunk, f"{head}.weight", trunk.get_parameter(f"{embedding}.weight"))
        return chain.on(trunk)

    @contextmanager
    def exactly(self) -> Iterator[None]:
        with torch.no_grad(), exact_fp32(), torch.autocast(self.device.type, enabled=False):
            yield

    @cached_property
    def _probed(self) -> _Probed:
        with self.exactly():
            chain = BlockChain(self._load_trunk(), partial(_runnable_block, self.source, self.device))
            if refused := refused_ends(chain, self.plan.ends):
                self.plan = replace(self.plan, skipped=self.plan.skipped | refused).with_specs(dict.fromkeys(refused))
                self.plan.require_fit()
            return _Probed(chain.on(self.model), *chain.probe())

    def _require_worthwhile(self) -> None:
        """Running a block can show more layers to skip. The first of each kind stands for the others."""
        refused: dict[tuple[str, ...], dict[str, str]] = {}
        skipped = dict(self.plan.skipped)
        for index, name in enumerate(self.blocks()):
            if (kind := tuple(_within(name, self.plan.units))) not in refused:
                refused[kind] = self.open_block(index)[2].refused
            skipped |= {f"{name}.{layer}": reason for layer, reason in refused[kind].items()}
        require_worthwhile(self.model, self.plan.recipe, self.plan.units, skipped)

    def _load_trunk(self) -> PreTrainedModel:
        """All of the model but its blocks."""
        return self.source.load("", self.device, torch.float32, without=list(find_blocks(self.model)))


def _runnable_block(source: Source, device: torch.device, name: str) -> nn.Module:
    return probing_copy(source.load(name, CPU), device)


def _within(block: str, names: Iterable[str]) -> list[str]:
    return [name.removeprefix(f"{block}.") for name in names if is_within(name, block)]
