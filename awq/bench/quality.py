"""What each step of the method gains on a trained model, under a fixed protocol."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from awq.bench import texts
from awq.bench.report import Report
from awq.bench.steps import STEPS
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.side_files import SideFiles
from awq.corpus import Corpus
from awq.engine.mirror.generate import MirroredEngine
from awq.hf.devices import CPU
from awq.hf.export.save import loaded_contents, write_checkpoint
from awq.hf.load import load_model
from awq.hf.text.tokenizer import load_tokenizer
from awq.hf.text.tokens import Encoder, cut, fit_length, to_batches
from awq.quant.grid import Grid
from awq.quant.metrics import compare
from awq.quantize.calibration import Samples, write_more
from awq.quantize.job import Job
from awq.quantize.options import Options
from awq.quantize.pipeline import quantize
from awq.quantize.run.distributed import Workers
from awq.quantize.run.memory_sink import MemorySink
from awq.quantize.run.source import InMemory
from awq.quantize.solve.gptq import round_to_nearest

TEST_SAMPLES, TEST_LENGTH = 16, 1024


@torch.no_grad()
def run(
    name: str,
    test: Corpus,
    calib: Corpus | None,
    chat_model: str | None,
    steps: Sequence[str],
    options: Options,
    kv_bits: Sequence[int],
    device: torch.device,
) -> Iterator[Report]:
    """A row for each step, and one more for each width of the cache. Both files are read from their starts."""
    checkpoint = Checkpoint(name)
    tokenizer, stored = load_tokenizer(checkpoint), load_model(checkpoint, "cpu", "stored")
    encoder, length = Encoder(lambda: tokenizer), fit_length(stored.config, TEST_SAMPLES, TEST_LENGTH)
    tested = torch.tensor(encoder.first_tokens(test, TEST_SAMPLES * length)).split(length)
    others = {"code": [row[:length] for row in texts.code(tokenizer)]}
    if chat_model:
        others["chat"] = texts.chat(tokenizer, chat_model, device)
    original = partial(_logits, _in_float32(copy.deepcopy(stored), device))

    def score(logits: Callable[[Tensor], Tensor], rows: Sequence[Tensor]) -> Report:
        found = compare([(logits(row)[:-1].to(device), original(row)[:-1], row[1:])] for row in rows)
        return {key: value for key, value in asdict(found).items() if isinstance(value, int | float)}

    for step in steps:
        job = Job(checkpoint, model := copy.deepcopy(stored), InMemory(model), options, Workers(device))
        start = time.perf_counter()
        if (effort := STEPS[step]) is None:
            _round_to_nearest(job)
        else:
            job.effort = options.adapted(effort)
            quantize(job, MemorySink(job, _samples(job, encoder, tokenizer, calib)))
        seconds, size = time.perf_counter() - start, job.plan.quantized_bytes()
        if effort is not None:
            model, size = _saved_and_loaded(job, device)
        row = {"step": step, "seconds": seconds, "megabytes": size / 1e6}
        ours = partial(_logits, _in_float32(model, device))
        yield row | score(ours, tested) | {f"kl_{kind}": score(ours, rows)["kl"] for kind, rows in others.items()}
        for bits in kv_bits:  # on the CPU, whose kernels take float32
            cached = partial(_cached_logits, MirroredEngine(_in_float32(model, CPU), kv_bits=bits))
            yield {"step": step, "kv_bits": bits} | score(cached, tested)


def _samples(job: Job, encoder: Encoder, tokenizer: Any, calib: Corpus | None) -> Samples:
    """Exactly the start of the text, as other tools are given it. The command would draw from all over it."""
    if calib is None:
        return job.draw_samples(lambda: tokenizer, None, job.effort.writes)
    rows = cut(encoder.first_tokens(calib, job.sample_count * job.length), job.length, encoder.start())[
        : job.sample_count
    ]
    with job.exactly():
        written = (
            write_more(job.model, cache(job.writer), rows, encoder.start(), job.sample_count, job.length)
            if job.effort.writes
            else []
        )
    return Samples(to_batches(written + rows), to_batches(rows[:1]), calib.origin)  # the verdict isn't used


def _saved_and_loaded(job: Job, device: torch.device) -> tuple[Any, int]:
    """The job's model as its checkpoint gives it back, and the size of that one's weight files."""
    model: Any = job.model
    contents, side_files = loaded_contents(model, job.checkpoint, job.plan.config), SideFiles(job.checkpoint, [])
    with TemporaryDirectory() as folder:
        size = write_checkpoint(Path(folder), model, model.disk_names, contents, side_files)
        return load_model(Checkpoint(folder), device, torch.float32), size


def _round_to_nearest(job: Job) -> None:
    grid = Grid(job.plan.config.spec)
    for name, layer in _in_float32(job.model, CPU).named_modules():
        if name in job.plan.units and isinstance(layer, nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(round_to_nearest(weight[None], grid).dequantize(grid)[0])


def _in_float32(model: Any, device: torch.device) -> Any:
    return nn.Module.to(model, device, torch.float32)


def _cached_logits(engine: MirroredEngine, row: Tensor) -> Tensor:
    return engine.logits(row.tolist())


def _logits(model: Any, row: Tensor) -> Tensor:
    return model(input_ids=row[None].to(model.device), use_cache=False).logits[0]
