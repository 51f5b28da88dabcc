"""Measures whole runs of `awq quantize` on random Llamas, from folder to folder. docs/quantize.md has the figures."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import awq

TEXT = Path(awq.__file__).parent / "quantize" / "held_out.txt"
SMALL = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
LLAMA_3_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
MB = 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(required=True)
    for run, layers in ((memory, 10), (speed, 6)):
        mode = modes.add_parser(run.__name__, help=run.__doc__)
        mode.add_argument("--layers", type=int, default=layers)
        mode.set_defaults(run=run)
        if run is memory:
            mode.add_argument("--cap", type=int, default=800, metavar="MB", help="on all that the process can write to")
    args = parser.parse_args()
    args.run(args)


def memory(args: argparse.Namespace) -> None:
    """The peak at some depth and at 10 times that, under a cap that the deeper model exceeds. On Linux, on the CPU."""
    import resource

    cap = (args.cap * MB, args.cap * MB)
    for layers in (args.layers, 10 * args.layers):
        with TemporaryDirectory() as folder:
            source, out = Path(folder, "source"), Path(folder, "out")
            with ProcessPoolExecutor(1) as maker:  # not here: a child starts with its parent's peak
                size = maker.submit(make_model, source, layers, SMALL, "float32", "cpu").result()
            settings = ["--calib", str(TEXT), "--samples", "2", "--seq-len", "64", "--effort", "fast"]
            command = [sys.executable, "-m", "awq", "quantize", str(source), str(out), *settings, "--device", "cpu"]
            process = subprocess.Popen(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, cap))
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"The run failed under a cap of {args.cap} MB.")
            peak = usage.ru_maxrss * 1024  # mapped pages included
            print(f"{layers} layers: weights {size // MB} MB, cap {args.cap} MB, peak {peak // MB} MB", flush=True)


def speed(args: argparse.Namespace) -> None:
    """The time from block to block at Llama-3-8B's shape, with reading and the resume state. On a GPU."""
    import torch

    from awq.checkpoint.output import Output
    from awq.corpus import Corpus
    from awq.hf.devices import resolve_device
    from awq.quantize.job import Job
    from awq.quantize.options import Options
    from awq.quantize.run.distributed import Workers
    from awq.quantize.run.folder_sink import quantize_to_folder
    from awq.quantize.run.stored_job import StoredJob

    device, solve, starts = resolve_device("cuda"), Job.solve, []

    def timed(*arguments: Any) -> Any:
        starts.append(time.perf_counter())
        return solve(*arguments)

    with TemporaryDirectory() as folder, patch.object(Job, "solve", timed):
        make_model(Path(folder, "source"), args.layers, LLAMA_3_8B, "bfloat16", "cuda")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        began, output = time.perf_counter(), Output(Path(folder, "out"), overwrite=False)
        with output.claimed():
            job = StoredJob(str(Path(folder, "source")), Options(samples=128), Workers(device))
            quantize_to_folder(job, output, Corpus(torch.randint(LLAMA_3_8B["vocab_size"], (136, 512))))
        total = time.perf_counter() - began
    blocks = [end - start for start, end in pairwise(starts)]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; {args.layers} blocks, 128 x 512 tokens")
    print(f"{statistics.median(blocks):.2f} s a block, the median of {', '.join(f'{each:.2f}' for each in blocks)}")
    print(f"{total:.1f} s in all, and at most {torch.cuda.max_memory_allocated() / 1e9:.1f} GB of GPU memory in use")


def make_model(folder: Path, layers: int, shape: dict[str, int], dtype: str, device: str) -> int:
    """With a tokenizer of bytes. Returns the size of its weights."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    core = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    config = AutoConfig.for_model("llama", num_hidden_layers=layers, **shape)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="1GB")
    return sum(parameter.nbytes for parameter in model.parameters())


if __name__ == "__main__":
    main()
