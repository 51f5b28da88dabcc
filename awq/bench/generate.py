"""The speed of whole calls of `generate`, beside vLLM and transformers."""

import gc
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from _awq_vllm import METHOD
from awq.bench.random_model import quantize_ends, random_model, stored_config
from awq.bench.report import Report
from awq.bench.shapes import ModelShape
from awq.bench.timing import Roofline
from awq.checkpoint.files import CONFIG
from awq.checkpoint.writer import write_json
from awq.engine.mirror.generate import MirroredEngine
from awq.errors import AWQError, InputError
from awq.hf.devices import running_dtype
from awq.quant.choices import UNQUANTIZED, W4A16

SAMPLING = {"temperature": 0.6, "top_k": 50, "top_p": 0.9}
TRANSFORMERS_TOKENS = 16  # its loop is too slow to wait for more
PLUGIN = "vllm-awq"  # vLLM on our kernels
VLLM_KERNELS = {"vllm": "", "vllm-marlin": "MacheteLinearKernel", PLUGIN: ""}  # those that each turns off
VLLM_CACHE_MARGIN = 1.25

# Takes prompts [batch, length] on the CPU and a number of new tokens, and returns when those are on the host.
Generate = Callable[[torch.Tensor, int], None]


@dataclass(frozen=True)
class Traffic:
    """The calls that every provider is timed on."""

    shape: ModelShape
    batches: Sequence[int]
    context: int  # tokens in each prompt, when decoding
    new_tokens: int
    prefill: int  # tokens in the long prompt
    repeats: int
    sample: bool


def run(
    traffic: Traffic, device: torch.device, schemes: Sequence[str], peers: Sequence[str], head_bits: int = UNQUANTIZED
) -> Iterator[Report]:
    if traffic.shape.experts and set(schemes) != {W4A16}:
        raise InputError(f"A mixture of experts takes only the scheme {W4A16}.")
    if VLLM_KERNELS.keys() & set(peers) and not (device.type == "cuda" and find_spec("vllm")):
        raise InputError("The peer vllm needs a GPU and `pip install vllm`.")
    if head_bits != UNQUANTIZED and (peers or set(schemes) != {W4A16}):
        raise InputError(
            f"A quantized head is timed with the scheme {W4A16} alone. Leave out the others and the peers."
        )
    for scheme in schemes:
        yield {"provider": f"awq {scheme}"} | _time_awq(traffic, device, scheme, head_bits)
    for peer in peers:
        gc.collect()
        torch.cuda.empty_cache()
        if peer in VLLM_KERNELS:  # in a process of its own, since it chooses its kernels once
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                yield {"provider": peer} | process.submit(_time_vllm, traffic, peer).result()
        else:
            generate = _calling(random_model(traffic.shape, device, torch.bfloat16).generate, traffic, device)
            yield {"provider": peer} | _measure(generate, traffic, min(traffic.new_tokens, TRANSFORMERS_TOKENS))


def _measure(generate: Generate, traffic: Traffic, new_tokens: int) -> Report:
    """Decoding is what a whole call takes beyond a call for one token."""

    def seconds(batch: int, length: int, count: int) -> float:
        prompts = torch.randint(
            3, traffic.shape.vocabulary, (batch, length), generator=torch.Generator().manual_seed(0)
        )
        times = []
        for _ in range(1 + traffic.repeats):  # the first warms up
            start = time.perf_counter()
            generate(prompts, count)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    figures = {"prefill_ms": 1e3 * seconds(1, traffic.prefill, 1)}
    for batch in traffic.batches:
        whole, first = (seconds(batch, traffic.context, count) for count in (new_tokens, 1))
        figures[f"tokens_per_second_at_{batch}"] = batch * (new_tokens - 1) / (whole - first)
    return figures


def _calling(generate: Callable[..., Any], traffic: Traffic, device: torch.device) -> Generate:
    """A `generate` with transformers' arguments."""
    settings = {"do_sample": traffic.sample, "pad_token_id": 0, **(SAMPLING if traffic.sample else {})}

    def call(prompts: torch.Tensor, count: int) -> None:
        prompts, lengths = prompts.to(device), {"max_new_tokens": count, "min_new_tokens": count}
        output = generate(prompts, attention_mask=torch.ones_like(prompts), **lengths, **settings).cpu()
        require_length(output.shape[1] - prompts.shape[1], count)

    return call


def _time_awq(traffic: Traffic, device: torch.device, scheme: str, head_bits: int) -> Report:
    dtype = running_dtype(torch.bfloat16, device)
    model = random_model(traffic.shape, device, dtype, scheme)
    if head_bits != UNQUANTIZED:
        quantize_ends(model, traffic.shape, device, head_bits)
    generate = partial(MirroredEngine(model).generate, prompt_lookup_num_tokens=0)  # random weights repeat themselves
    figures = _measure(_calling(generate, traffic, device), traffic, traffic.new_tokens)
    if scheme == W4A16 and device.type == "cuda":
        bus = Roofline.measure(device, dtype).bytes_per_second
        for batch in traffic.batches:
            moved = traffic.shape.step_bytes(batch, traffic.context + traffic.new_tokens // 2, head_bits)
            figures[f"bus_share_at_{batch}"] = moved * figures[f"tokens_per_second_at_{batch}"] / batch / bus
    return figures


def _time_vllm(traffic: Traffic, peer: str) -> Report:
    """vLLM with its defaults, on dummy weights in the AWQ format. It is given room for the largest batch."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # it logs to stdout, where the results go
    os.environ.update(VLLM_DISABLED_KERNELS=VLLM_KERNELS[peer], VLLM_NO_USAGE_STATS="1")
    import vllm

    shape, batch = traffic.shape, max(traffic.batches)
    longest = max(traffic.prefill, traffic.context) + traffic.new_tokens
    tokens = max(longest, batch * (traffic.context + traffic.new_tokens))
    token_bytes = 2 * shape.layers * shape.key_heads * shape.head_size * torch.bfloat16.itemsize
    with TemporaryDirectory() as folder:
        write_json(Path(folder, CONFIG), stored_config(shape, quantized=True))
        model = vllm.LLM(
            folder,
            load_format="dummy",
            quantization=METHOD if peer == PLUGIN else None,
            skip_tokenizer_init=True,
            enable_prefix_caching=False,  # or the repeats would skip their prompts
            max_model_len=longest,
            max_num_seqs=batch,
            kv_cache_memory_bytes=int(VLLM_CACHE_MARGIN * tokens * token_bytes),
            gpu_memory_utilization=0.3,  # with the cache's size given, only what must be free at the start
        )
        sampling = SAMPLING if traffic.sample else {"temperature": 0}

        def call(prompts: torch.Tensor, count: int) -> None:
            settings = vllm.SamplingParams(max_tokens=count, ignore_eos=True, detokenize=False, **sampling)
            for answer in model.generate(
                [{"prompt_token_ids": row} for row in prompts.tolist()], settings, use_tqdm=False
            ):
                require_length(len(answer.outputs[0].token_ids), count)

        return _measure(call, traffic, traffic.new_tokens) | {"version": vllm.__version__}


def require_length(found: int, wanted: int) -> None:
    if found != wanted:
        raise AWQError(f"A call gave {found} new tokens, not {wanted}. Ask for a shorter text.")
