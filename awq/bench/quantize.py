"""The time and the memory of a whole run of `awq quantize`, from folder to folder."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from awq.bench.random_model import save_random_model
from awq.bench.report import Report
from awq.bench.shapes import ModelShape
from awq.checkpoint.output import Output
from awq.corpus import Corpus
from awq.quantize.calibration import DEFAULT_SAMPLES, MAX_HELD_OUT
from awq.quantize.job import FinishedBlock
from awq.quantize.options import Options
from awq.quantize.run.distributed import Workers
from awq.quantize.run.folder_sink import FolderSink
from awq.quantize.run.stored_job import StoredJob
from awq.support.memory import peak_memory


def run(shape: ModelShape, options: Options, device: torch.device, cap: int | None) -> Report:
    """One run on a random model. `cap` limits the GB of GPU memory that torch may take."""
    with TemporaryDirectory() as folder:
        size = save_random_model(shape, Path(folder, "source"), device)
        torch.cuda.empty_cache()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # so that the peaks are the run's
            figures = process.submit(_measure, Path(folder), shape.vocabulary, options, device, cap).result()
    return {"layers": shape.layers, "source_gb": size / 1e9, **figures}


class _TimedJob(StoredJob):
    def __init__(self, name: str, options: Options, workers: Workers) -> None:
        super().__init__(name, options, workers)
        self.times: list[float] = []  # at which the first block was begun, and each was finished

    def solve(self, *arguments: Any) -> FinishedBlock:
        self.times[:] = self.times or [time.perf_counter()]
        block = super().solve(*arguments)
        self.times.append(time.perf_counter())
        return block


def _measure(folder: Path, vocabulary: int, options: Options, device: torch.device, cap: int | None) -> Report:
    is_gpu = device.type == "cuda"
    if cap and is_gpu:
        share = cap * 1e9 / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)
    samples = (options.samples or DEFAULT_SAMPLES[device.type]) + MAX_HELD_OUT
    text = torch.randint(vocabulary, (samples, options.length), generator=torch.Generator().manual_seed(0))
    start, output = time.perf_counter(), Output(folder / "out", overwrite=False)
    with output.claimed():
        FolderSink(job := _TimedJob(str(folder / "source"), options, Workers(device)), output, Corpus(text)).run()
    blocks = [end - begin for begin, end in pairwise(job.times)]
    # The first block also loads the libraries' kernels.
    figures = {"block_seconds": statistics.median(blocks[1:] or blocks), "total_seconds": time.perf_counter() - start}
    if is_gpu:
        figures["gpu_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
    if peak := peak_memory():
        figures["host_gb"] = peak / 1e9
    return figures
