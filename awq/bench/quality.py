"""What each step of the method gains on a trained model, under a fixed protocol."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from awq.bench import texts
from awq.bench.report import Report
from awq.bench.steps import STEPS
from awq.checkpoint.reader import Checkpoint
from awq.corpus import Corpus
from awq.engine.mirror.generate import MirroredEngine
from awq.gguf.reader import GgufWeights
from awq.hf.devices import CPU
from awq.hf.load import load_model
from awq.hf.text.tokenizer import load_tokenizer
from awq.hf.text.tokens import Encoder, cut, fit_length, to_batches
from awq.hf.weights import copy_module
from awq.quant.grid import Grid
from awq.quant.metrics import compare
from awq.quantize.calibration import Samples, write_more
from awq.quantize.options import Options
from awq.quantize.run.destination import destination
from awq.quantize.run.distributed import Workers
from awq.quantize.run.source import InMemory
from awq.quantize.run.stored_job import StoredJob
from awq.quantize.solve.codes import round_to_nearest

TEST_SAMPLES, TEST_LENGTH = 16, 1024


class Judge:
    """Compares models with an original, in float32. The text is read from its start."""

    @torch.no_grad()
    def __init__(self, name: str, test: Corpus, chat_model: str | None, device: torch.device) -> None:
        self.name, self.device, checkpoint = name, device, Checkpoint(name)
        tokenizer, self.original = load_tokenizer(checkpoint), load_model(checkpoint, device, torch.float32)
        length = fit_length(self.original.config, TEST_SAMPLES, TEST_LENGTH)
        self.tested = torch.tensor(Encoder(lambda: tokenizer).first_tokens(test, TEST_SAMPLES * length)).split(length)
        self._others = {"code": [row[:length] for row in texts.code(tokenizer)]}
        if chat_model:
            self._others["chat"] = texts.chat(tokenizer, chat_model, device)

    @torch.no_grad()
    def score(self, logits: Callable[[Tensor], Tensor], rows: Sequence[Tensor]) -> Report:
        found = compare([(logits(row)[:-1].to(self.device), _logits(self.original, row)[:-1], row[1:])] for row in rows)
        return {key: value for key, value in asdict(found).items() if isinstance(value, int | float)}

    def of_model(self, model: Any) -> Report:
        ours = partial(_logits, model)
        others = {f"kl_{kind}": self.score(ours, rows)["kl"] for kind, rows in self._others.items()}
        return self.score(ours, self.tested) | others

    def of_peer(self, path: str) -> Report:
        model, size = self.read_gguf(Path(path))
        return {"step": Path(path).name, "megabytes": size / 1e6} | self.of_model(model)

    def read_gguf(self, path: Path) -> tuple[Any, int]:
        weights = GgufWeights(path, self.original, InMemory(self.original).load)
        return weights.load("", self.device), weights.weight_bytes


class _ProtocolJob(StoredJob):
    def draw_samples(
        self, get_tokenizer: Callable[[], PreTrainedTokenizerBase], corpus: Corpus | None, writes: bool
    ) -> Samples:
        """Exactly the start of the text, as other tools are given it. The command would draw from all over it."""
        if corpus is None:
            return super().draw_samples(get_tokenizer, None, writes)
        encoder, count = Encoder(get_tokenizer), self.sample_count
        rows = cut(encoder.first_tokens(corpus, count * self.length), self.length, encoder.start())[:count]
        with self.exactly():
            written = (
                write_more(self.model, cache(self.writer), rows, encoder.start(), count, self.length) if writes else []
            )
        return Samples(to_batches(written + rows), to_batches(rows[:1]), corpus.origin)  # the verdict isn't used


def run(
    judge: Judge, calib: Corpus | None, steps: Sequence[str], options: Options, kv_bits: Sequence[int]
) -> Iterator[Report]:
    """A row for each step, as it is read back from its files, and one more for each width of the cache."""
    for step in steps:
        job, start = _ProtocolJob(judge.name, options, Workers(judge.device)), time.perf_counter()
        if (effort := STEPS[step]) is None:
            model, size = _rounded_to_nearest(job, judge.original), job.plan.quantized_bytes()
        else:
            job.effort = options.adapted(effort)
            model, size = _quantized(job, calib, judge)
        yield {"step": step, "seconds": time.perf_counter() - start, "megabytes": size / 1e6} | judge.of_model(model)
        for bits in kv_bits:  # on the CPU, whose kernels take float32
            cached = partial(_cached_logits, MirroredEngine(nn.Module.to(model, CPU), kv_bits=bits))
            yield {"step": step, "kv_bits": bits} | judge.score(cached, judge.tested)


def _quantized(job: StoredJob, calib: Corpus | None, judge: Judge) -> tuple[Any, int]:
    """The model, and the size of its weight files."""
    place, sink = destination(job.options)
    with TemporaryDirectory() as folder:
        output = place(Path(folder, "model.gguf" if job.plan.is_gguf else "model"), overwrite=False)
        with output.claimed():
            size = sink(job, output, calib).run().quantized_bytes
        if job.plan.is_gguf:
            return judge.read_gguf(output.path)
        return load_model(Checkpoint(output.path), judge.device, torch.float32), size


@torch.no_grad()
def _rounded_to_nearest(job: StoredJob, original: nn.Module) -> Any:
    grid, model = Grid(job.plan.recipe.default), copy_module(original)
    for name, layer in model.named_modules():
        if name in job.plan.units and isinstance(layer, nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(round_to_nearest(weight[None], grid).dequantize(grid)[0])
    return model


def _cached_logits(engine: MirroredEngine, row: Tensor) -> Tensor:
    return engine.logits(row.tolist())


def _logits(model: Any, row: Tensor) -> Tensor:
    return model(input_ids=row[None].to(model.device), use_cache=False).logits[0]
