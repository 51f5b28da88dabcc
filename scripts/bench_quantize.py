"""Times the quantizer on one block of a real model's shape with random weights, and measures its peak GPU memory.

Run `python scripts/bench_quantize.py --help` for the options. docs/quality.md has the figures.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from awq.cli.arguments import at_least
from awq.hf.devices import resolve_device
from awq.hf.text.tokens import BATCH_TOKENS
from awq.quant.choices import PER_CHANNEL, SCHEMES, W4A16
from awq.quant.spec import WeightSpec
from awq.quantize.options import EFFORTS
from awq.quantize.run.distributed import Workers
from awq.quantize.solve import block as solver
from awq.quantize.solve.block import solve_block
from awq.quantize.solve.hessian import Statistics
from awq.quantize.solve.precision import exact_fp32
from awq.quantize.solve.streams import BlockRunner, CalibrationBatch
from awq.quantize.solve.tune import Tuner
from awq.quantize.trace.chain import BlockChain
from awq.quantize.trace.structure import find_structure

FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
PRESETS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-3-8b": ("llama", (4096, 14336, 32, 8, 128), {}),
    "llama-3-70b": ("llama", (8192, 28672, 64, 8, 128), {}),
    "mixtral-8x7b": ("mixtral", (4096, 14336, 32, 8, 128), {}),
    "qwen3-30b-a3b": ("qwen3_moe", (2048, 6144, 32, 4, 128), QWEN_EXPERTS),
    "tiny": ("llama", (256, 512, 2, 1, 128), {}),
}
PHASES = {
    "forward": (BlockRunner, "run"),
    "statistics": (Statistics, "add"),
    "refit": (solver, "refit"),
    "scale": (solver, "search_scales"),
    "round": (solver, "solve"),
    "tune": (Tuner, "tune"),
}
VOCABULARY = 32000
GROUP_SIZE = 128
HELD_OUT = 8  # samples, as a real run carries them


def main() -> None:
    args = parse_arguments()
    device = resolve_device(args.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    job = f"{args.scheme} on {args.samples} x {args.seq_len} tokens, effort {args.effort}"
    print(f"{name}, torch {torch.__version__}; {job}")
    if args.cap and device.type == "cuda":
        share = args.cap * 1e9 / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0), device)
    with torch.no_grad(), exact_fp32():
        prepare("tiny", args, device)()  # loads the libraries' kernels
        for model in args.models:
            measure(model, prepare(model, args, device), device)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("models", choices=PRESETS, nargs="+", help="the shapes")
    add("--device", default="auto", help="cpu, cuda or cuda:N")
    add("--effort", choices=EFFORTS, default="default", help="as for awq quantize")
    add("--scheme", choices=SCHEMES, default=W4A16, help="likewise")
    add("--samples", type=at_least(1), default=128, help="calibration samples")
    add("--seq-len", type=at_least(2), default=512, help="tokens in each")
    add("--cap", type=at_least(1), help="GB of GPU memory that torch may take")
    return parser.parse_args()


def prepare(preset: str, args: argparse.Namespace, device: torch.device) -> Callable[[], object]:
    """All that a run does for a block once it is read: from bf16 weights on the host to codes on the host."""
    kind, shape, more = PRESETS[preset]
    fields = dict(zip(FIELDS, shape, strict=True))
    config = AutoConfig.for_model(kind, **fields, **more, num_hidden_layers=1, vocab_size=VOCABULARY)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    chain, batches = BlockChain(model), []
    for count, held_out in ((args.samples, False), (HELD_OUT, True)):
        for input_ids in torch.randint(VOCABULARY, (count, args.seq_len)).split(max(1, BATCH_TOKENS // args.seq_len)):
            hidden, calls = chain.record(input_ids)
            batches.append(CalibrationBatch(hidden.float(), hidden.float(), calls, held_out))
    noise, (call,) = chain.probe()
    ((name, block),) = chain.blocks.items()
    model.cpu()
    spec = WeightSpec(GROUP_SIZE if args.scheme == W4A16 else PER_CHANNEL, input_bits=SCHEMES[args.scheme])

    def solve() -> object:
        structure = find_structure(block, noise.to(device), call.to(device))
        return solve_block(name, 0, block, structure, batches, spec, EFFORTS[args.effort], Workers(device))

    return solve


def measure(model: str, solve: Callable[[], object], device: torch.device) -> None:
    """The timers wait for the device, so the total is a little above that of a run without them."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    clock = Clock(device)
    with ExitStack() as patches:
        for phase, (owner, method) in PHASES.items():
            patches.enter_context(patch.object(owner, method, clock.timing(phase)(getattr(owner, method))))
        with clock.timing("other"):
            solve()
    phases = ", ".join(f"{phase} {clock.seconds[phase]:.2f}" for phase in (*PHASES, "other") if clock.seconds[phase])
    print(f"{model}: {sum(clock.seconds.values()):.2f} s a block ({phases})", flush=True)
    if device.type == "cuda":
        used, held = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        print(f"{model}: at most {used / 1e9:.1f} GB in use, and {held / 1e9:.1f} GB with torch's cache", flush=True)


class Clock:
    """Each moment counts toward the innermost phase."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._device, self._phases, self._last = device, list[str](), 0.0

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        self._tick()
        self._phases.append(phase)
        try:
            yield
        finally:
            self._tick()
            self._phases.pop()

    def _tick(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()
        if self._phases:
            self.seconds[self._phases[-1]] += now - self._last
        self._last = now


if __name__ == "__main__":
    main()
