"""Times `generate` on a model of a real one's shape with random weights, beside transformers in bf16.

Run `python scripts/bench_generate.py --help` for the options. docs/performance.md has the figures.
"""

import argparse
import copy
import dataclasses
import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from awq.bench.integer import rotation
from awq.cli.arguments import at_least
from awq.engine.mirror.generate import MirroredEngine
from awq.formats.plain import QuantizedWeight
from awq.formats.transformed import INPUT_BITS
from awq.hf.devices import resolve_device, running_dtype
from awq.hf.install import replace_experts
from awq.hf.tree import replace
from awq.modules.quant_linear import QuantLinear
from awq.quant.choices import SCHEMES, W4A16

FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
PRESETS = {  # those fields, the vocabulary, and whether the head is the embedding
    "llama-3-8b": ((32, 4096, 14336, 32, 8), 128256, False),
    "llama-3.2-1b": ((16, 2048, 8192, 32, 8), 128256, True),
    "smollm2-135m": ((30, 576, 1536, 9, 3), 49152, True),
    "mixtral-8x7b": ((32, 4096, 14336, 32, 8), 32000, False),
    "qwen3-30b-a3b": ((48, 2048, 6144, 32, 4), 151936, False),
}
MIXTURES: dict[str, dict[str, Any]] = {  # their further settings
    "mixtral-8x7b": {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "head_dim": 128,
    },
}
SAMPLING = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "temperature": 0.6, "top_k": 50, "top_p": 0.9},
}
WEIGHT_SPREAD = 0.02
MIXTURE_EMBEDDING_SPREAD = 100.0  # random layers would drown smaller ones, and then all tokens pick the same experts
FIRST_CALL_TOKENS = 8


def main() -> None:
    args = parse_arguments()
    device = resolve_device(args.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    dtype = running_dtype(torch.bfloat16, device)
    show(f"{args.model} on {name}, torch {torch.__version__}, {dtype}; medians of {args.repeats}")
    with torch.cuda.device(device.index if device.type == "cuda" else -1), torch.no_grad():
        for scheme in args.scheme:
            show(f"{scheme}:")
            time_engine(args, random_model(args, device, dtype, scheme))
            gc.collect()
        if not args.no_peer:
            time_transformers(args, random_model(args, device, torch.bfloat16, None))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", choices=PRESETS, default="llama-3-8b", help="the shape")
    add("--scheme", choices=SCHEMES, nargs="+", default=[W4A16], help="each is timed in turn")
    add("--device", default="auto", help="cpu, cuda or cuda:N")
    add("--batch", type=at_least(1), nargs="+", default=[1, 16], help="sequences to decode at once")
    add("--context", type=at_least(1), default=512, help="tokens in each prompt, when decoding")
    add("--new-tokens", type=at_least(2), default=256, help="tokens to decode")
    add("--prefill", type=at_least(1), default=2048, help="tokens in the long prompt")
    add("--repeats", type=at_least(1), default=5, help="timings of each case, after one to warm up")
    add("--no-peer", action="store_true", help="leave out transformers in bf16, where Mixtral takes 93 GB")
    args = parser.parse_args()
    if args.model in MIXTURES and set(args.scheme) != {W4A16}:
        parser.error(f"a mixture of experts takes only the scheme {W4A16}")
    return args


def random_model(args: argparse.Namespace, device: torch.device, dtype: torch.dtype, scheme: str | None) -> Any:
    """Built on the device, layer by layer. Layers of one shape hold the same values, each in its own memory."""
    shape, vocabulary, is_tied = PRESETS[args.model]
    context = max(args.prefill, args.context) + max(args.new_tokens, FIRST_CALL_TOKENS)
    settings: dict[str, Any] = dict(zip(FIELDS, shape, strict=True))
    settings |= MIXTURES.get(args.model, {"model_type": "llama"})
    config = AutoConfig.for_model(**settings, vocab_size=vocabulary, max_position_embeddings=context)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)

    @functools.cache
    def template(outputs: int, inputs: int) -> QuantLinear:
        return QuantLinear(random_weight(outputs, inputs, device, INPUT_BITS.get(scheme or W4A16)))

    if scheme and args.model in MIXTURES:
        give_random_experts(model, device)
    for name, module in list(model.model.named_modules()):
        if scheme and isinstance(module, nn.Linear) and name.endswith("_proj"):
            replace(model.model, name, copy.deepcopy(template(module.out_features, module.in_features)))
    template.cache_clear()
    for name, parameter in list(model.named_parameters()):
        values = torch.ones_like(parameter, device=device)
        if is_tied and name == "lm_head.weight":
            model.lm_head.weight = model.model.embed_tokens.weight
        else:
            values = values if values.dim() == 1 else values.normal_(std=WEIGHT_SPREAD)
            replace(model, name, nn.Parameter(values, requires_grad=False))
    if args.model in MIXTURES:
        model.model.embed_tokens.weight.normal_(std=MIXTURE_EMBEDDING_SPREAD)
    return model.eval()


def random_weight(outputs: int, inputs: int, device: torch.device, input_bits: int | None = None) -> QuantizedWeight:
    if input_bits:
        weight = QuantizedWeight.random(outputs, inputs, inputs, device)
        return dataclasses.replace(weight, transform=rotation(inputs, input_bits, device))
    group_size = next(size for size in (128, 64, 32) if inputs % size == 0)
    return QuantizedWeight.random(outputs, inputs, group_size, device)


def give_random_experts(model: Any, device: torch.device) -> None:
    """Packs one layer's experts, and copies them to the others. Each router is filled later, with its own values."""
    hidden = model.config.hidden_size
    intermediate = getattr(model.config, "moe_intermediate_size", model.config.intermediate_size)
    gate, down = random_weight(intermediate, hidden, device), random_weight(hidden, intermediate, device)
    first, *others = (name for name, module in model.named_modules() if hasattr(module, "experts"))
    block = model.get_submodule(first)
    replace_experts(block, [(gate, gate, down)] * len(block.gate.weight))
    for name in others:
        replace(model, name, copy.deepcopy(block))


def time_engine(args: argparse.Namespace, model: Any) -> None:
    engine, is_cuda = MirroredEngine(model), model.device.type == "cuda"
    clock = FirstToken()
    first_call = seconds(generation(engine.generate, model, 1, args.context, FIRST_CALL_TOKENS, streamer=clock))
    show(f"first call: a token after {clock.seconds:.2f} s, and {FIRST_CALL_TOKENS} after {first_call:.2f} s")

    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    prefill = median_seconds(generation(engine.generate, model, 1, args.prefill, 1), args.repeats)
    peak = f", peak memory {torch.cuda.max_memory_allocated() / 1e9:.2f} GB" if is_cuda else ""
    show(f"prefill of {args.prefill} tokens: {prefill * 1e3:.1f} ms{peak}")

    for batch in args.batch:
        for name, settings in SAMPLING.items():
            show(
                f"batch {batch}, {name}: {decode_speed(args, engine.generate, model, batch, args.new_tokens, settings)}"
            )


def time_transformers(args: argparse.Namespace, model: Any) -> None:
    prompt = random_prompts(model, 1, args.prefill)
    through_generate = median_seconds(generation(model.generate, model, 1, args.prefill, 1), args.repeats)
    bare = median_seconds(lambda: model(prompt, logits_to_keep=1), args.repeats)
    times = f"{through_generate * 1e3:.1f} ms through generate, {bare * 1e3:.1f} ms as a bare forward"
    show(f"transformers in bf16, prefill of {args.prefill} tokens: {times}")
    speed = decode_speed(args, model.generate, model, 1, min(args.new_tokens, 16), SAMPLING["greedy"])
    show(f"transformers in bf16, batch 1, greedy: {speed}")


def decode_speed(
    args: argparse.Namespace, generate: Callable[..., Any], model: Any, batch: int, count: int, settings: Any
) -> str:
    """Decoding is what a whole call takes beyond a call for one token."""
    whole, first = (
        median_seconds(generation(generate, model, batch, args.context, tokens, **settings), args.repeats)
        for tokens in (count, 1)
    )
    step = (whole - first) / (count - 1)
    return (
        f"{batch / step:.1f} tokens/s ({step * 1e3:.3f} ms a step); first token after {first * 1e3:.1f} ms; "
        f"{batch * count / whole:.1f} tokens/s with the prefill"
    )


def generation(
    generate: Callable[..., Any], model: Any, batch: int, context: int, count: int, **settings: Any
) -> Callable[[], None]:
    prompts = random_prompts(model, batch, context)
    mask = torch.ones_like(prompts)

    def call() -> None:
        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        output = generate(prompts, attention_mask=mask, pad_token_id=0, **lengths, **settings)
        if output.shape != (batch, context + count):
            sys.exit(f"generate returned the shape {list(output.shape)}.")

    return call


def random_prompts(model: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, model.config.vocab_size, (batch, length), device=model.device)


class FirstToken:
    """A streamer that notes how long after its making the first new token came."""

    def __init__(self) -> None:
        self._start, self.seconds = time.perf_counter(), 0.0

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() == 1 and not self.seconds:
            self.seconds = time.perf_counter() - self._start

    def end(self) -> None:
        pass


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(call: Callable[[], Any], repeats: int) -> float:
    return statistics.median([seconds(call) for _ in range(1 + repeats)][1:])


def show(line: str) -> None:
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


if __name__ == "__main__":
    main()
