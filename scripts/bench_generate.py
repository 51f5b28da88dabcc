"""Times `generate` on a model of a real one's shape with random weights, beside transformers in bf16.

Run `python scripts/bench_generate.py --help` for the options. docs/performance.md has the figures.
"""

import argparse
import copy
import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig

from awq.cli.arguments import at_least
from awq.engine.generate import Engine
from awq.formats.plain import QuantizedWeight
from awq.models.devices import resolve_device, running_dtype
from awq.models.tree import replace
from awq.modules.linear import QuantLinear

FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
PRESETS = {  # those fields, the vocabulary, and whether the head is the embedding
    "llama-3-8b": ((32, 4096, 14336, 32, 8), 128256, False),
    "llama-3.2-1b": ((16, 2048, 8192, 32, 8), 128256, True),
    "smollm2-135m": ((30, 576, 1536, 9, 3), 49152, True),
}
SAMPLING = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "temperature": 0.6, "top_k": 50, "top_p": 0.9},
}
WEIGHT_SPREAD = 0.02
FIRST_CALL_TOKENS = 8


def main() -> None:
    args = parse_arguments()
    device = resolve_device(args.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    dtype = running_dtype(torch.bfloat16, device)
    show(f"{args.model} on {name}, torch {torch.__version__}, {dtype}; medians of {args.repeats}")
    with torch.cuda.device(device.index if device.type == "cuda" else -1), torch.no_grad():
        time_engine(args, random_model(args, device, dtype, quantized=True))
        if not args.no_peer:
            gc.collect()
            time_transformers(args, random_model(args, device, torch.bfloat16, quantized=False))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", choices=PRESETS, default="llama-3-8b", help="the shape")
    add("--device", default="auto", help="cpu, cuda or cuda:N")
    add("--batch", type=at_least(1), nargs="+", default=[1, 16], help="sequences to decode at once")
    add("--context", type=at_least(1), default=512, help="tokens in each prompt, when decoding")
    add("--new-tokens", type=at_least(2), default=256, help="tokens to decode")
    add("--prefill", type=at_least(1), default=2048, help="tokens in the long prompt")
    add("--repeats", type=at_least(1), default=5, help="timings of each case, after one to warm up")
    add("--no-peer", action="store_true", help="leave out transformers in bf16")
    return parser.parse_args()


def random_model(args: argparse.Namespace, device: torch.device, dtype: torch.dtype, quantized: bool) -> Any:
    """Built on the device, layer by layer. Layers of one shape hold the same values, each in its own memory."""
    shape, vocabulary, is_tied = PRESETS[args.model]
    context = max(args.prefill, args.context) + max(args.new_tokens, FIRST_CALL_TOKENS)
    settings: dict[str, Any] = dict(zip(FIELDS, shape, strict=True))
    config = LlamaConfig(**settings, vocab_size=vocabulary, max_position_embeddings=context)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)

    @functools.cache
    def template(outputs: int, inputs: int) -> QuantLinear:
        group_size = next(size for size in (128, 64, 32) if inputs % size == 0)
        return QuantLinear(QuantizedWeight.random(outputs, inputs, group_size, device))

    for name, module in list(model.model.named_modules()):
        if quantized and isinstance(module, nn.Linear):
            replace(model.model, name, copy.deepcopy(template(module.out_features, module.in_features)))
    template.cache_clear()
    for name, parameter in list(model.named_parameters()):
        values = torch.ones_like(parameter, device=device)
        if is_tied and name == "lm_head.weight":
            model.lm_head.weight = model.model.embed_tokens.weight
        else:
            values = values if values.dim() == 1 else values.normal_(std=WEIGHT_SPREAD)
            replace(model, name, nn.Parameter(values, requires_grad=False))
    return model.eval()


def time_engine(args: argparse.Namespace, model: Any) -> None:
    engine, is_cuda = Engine(model), model.device.type == "cuda"
    engine.prepare()  # as `from_quantized` does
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
