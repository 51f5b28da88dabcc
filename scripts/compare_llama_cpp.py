"""Times `generate` on the CPU against llama.cpp's Q4_1, in turns, on the same threads. See docs/performance.md.

It needs `pip install gguf`, and llama-bench and llama-quantize on the PATH.
"""

import argparse
import itertools
import json
import math
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from bench_generate import FIELDS, PRESETS, WEIGHT_SPREAD
from safetensors.torch import save_file
from transformers import AutoConfig, LlamaConfig

from awq import AutoAWQForCausalLM
from awq.cli.arguments import at_least
from awq.formats import GEMM
from awq.formats.plain import QuantizedWeight
from awq.ops.diagnose import check_cpu

SHORT_PROMPT = 1


def projections(config: Any) -> dict[tuple[str, str], tuple[int, int]]:
    """A block's matrices, by their names in transformers and in GGUF."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    return {
        ("self_attn.q_proj", "attn_q"): (queries, hidden),
        ("self_attn.k_proj", "attn_k"): (keys, hidden),
        ("self_attn.v_proj", "attn_v"): (keys, hidden),
        ("self_attn.o_proj", "attn_output"): (hidden, queries),
        ("mlp.gate_proj", "ffn_gate"): (inner, hidden),
        ("mlp.up_proj", "ffn_up"): (inner, hidden),
        ("mlp.down_proj", "ffn_down"): (hidden, inner),
    }


def write_random_checkpoint(preset: str, folder: Path) -> None:
    sizes, vocabulary, is_tied = PRESETS[preset]
    settings: dict[str, Any] = dict(zip(FIELDS, sizes, strict=True))
    group_size = math.gcd(128, settings["hidden_size"], settings["intermediate_size"])
    settings |= {"vocab_size": vocabulary, "tie_word_embeddings": is_tied, "max_position_embeddings": 8192}
    settings["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    config = LlamaConfig(**settings, architectures=["LlamaForCausalLM"])
    ones = torch.ones(config.hidden_size, dtype=torch.bfloat16)
    embeddings = torch.randn(config.vocab_size, config.hidden_size).mul_(WEIGHT_SPREAD).bfloat16()
    block = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for (name, _), shape in projections(config).items():
        parts = GEMM.pack(QuantizedWeight.random(*shape, group_size))
        block |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    tensors = {"model.embed_tokens.weight": embeddings, "model.norm.weight": ones}
    if not is_tied:
        tensors["lm_head.weight"] = embeddings.clone()
    for layer in range(config.num_hidden_layers):
        tensors |= {f"model.layers.{layer}.{name}": tensor.clone() for name, tensor in block.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)


def write_gguf(config: Any, path: Path) -> None:
    """A model of that shape with random weights, as llama.cpp's speed doesn't depend on their values."""
    unquantized = path.with_suffix(".f16")
    writer = gguf.GGUFWriter(unquantized, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    noise = torch.randn(1 << 22).mul_(WEIGHT_SPREAD).half().numpy()
    ones = np.ones(config.hidden_size, dtype=np.float32)
    block = {"attn_norm": ones, "ffn_norm": ones}
    block |= {name: np.resize(noise, shape) for (_, name), shape in projections(config).items()}
    tensors = {"token_embd": np.resize(noise, (config.vocab_size, config.hidden_size)), "output_norm": ones}
    if not config.tie_word_embeddings:
        tensors["output"] = tensors["token_embd"]
    for layer in range(config.num_hidden_layers):
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in block.items()}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    output_of("llama-quantize", unquantized, path.with_suffix(".part"), "Q4_1", torch.get_num_threads())
    path.with_suffix(".part").replace(path)
    unquantized.unlink()


def output_of(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


class Clock:
    """A streamer that notes when the prompt and then each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_awq(model: AutoAWQForCausalLM, prompt: int, tokens: int, sample: bool) -> tuple[float, float]:
    """Tokens a second of prefill and of decode, with the choice of each token included."""
    input_ids, clock = torch.randint(model.config.vocab_size, (1, prompt)), Clock()
    settings = {"do_sample": sample, "max_new_tokens": tokens + 1, "min_new_tokens": tokens + 1, "pad_token_id": 0}
    start = time.perf_counter()
    model.generate(input_ids, attention_mask=torch.ones_like(input_ids), streamer=clock, **settings)
    _, first, *_, last = clock.times
    return prompt / (first - start), tokens / (last - first)


def time_llama_cpp(program: str, path: Path, flash: int, prompt: int, tokens: int, depth: int) -> float:
    """Tokens a second of one test. llama-bench samples nothing: it feeds random tokens."""
    options = {"-t": torch.get_num_threads(), "-fa": flash, "-p": prompt, "-n": tokens, "-d": depth, "-r": 1, "-ngl": 0}
    words = [word for option in options.items() for word in option]
    (result,) = json.loads(output_of(program, "-m", path, "-o", "json", *words))
    return result["avg_ts"]


def compare(model: AutoAWQForCausalLM, path: Path, args: argparse.Namespace) -> dict[str, dict[str, list[float]]]:
    prompt, tokens = args.prompt, args.tokens
    tests = {f"decode {tokens}": (0, tokens, 0)}
    if prompt:
        tests |= {f"prefill {prompt}": (prompt, 0, 0), f"decode {tokens} after {prompt}": (0, tokens, prompt)}
    rates: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in tests}
    time_awq(model, prompt or SHORT_PROMPT, 2, args.sample)  # llama-bench warms up too
    for _ in range(args.rounds):
        ours = [time_awq(model, SHORT_PROMPT, tokens, args.sample)[1]]
        ours += time_awq(model, prompt, tokens, args.sample) if prompt else ()
        for (name, test), rate in zip(tests.items(), ours, strict=True):
            rates[name]["awq"].append(rate)
            for program, flash in itertools.product(args.llama_bench, args.flash):
                rates[name][f"{program} -fa {flash}"].append(time_llama_cpp(program, path, flash, *test))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", help=f"the folder of a quantized Llama, or a shape for random weights: {', '.join(PRESETS)}"
    )
    parser.add_argument("--work", type=Path, required=True, help="where the models that it writes are kept")
    parser.add_argument("--prompt", type=at_least(0), default=512, help="tokens; 0 times only decoding from the start")
    parser.add_argument("--tokens", type=at_least(1), default=128, help="to decode")
    parser.add_argument("--rounds", type=at_least(1), default=3)
    parser.add_argument("--llama-bench", nargs="+", default=["llama-bench"], help="one or more builds to time")
    parser.add_argument("--flash", nargs="+", type=int, default=[0, 1], help="llama-bench's -fa settings to time")
    parser.add_argument("--sample", action="store_true", help="sample by the generation config, instead of greedily")
    args = parser.parse_args()

    torch.manual_seed(0)
    args.work.mkdir(parents=True, exist_ok=True)
    folder = args.work / args.model if args.model in PRESETS else Path(args.model).resolve()
    if args.model in PRESETS and not (folder / "config.json").exists():
        write_random_checkpoint(args.model, folder)
    config = AutoConfig.from_pretrained(folder)
    path = args.work / f"{config.num_hidden_layers}x{config.hidden_size}-{folder.name}.gguf"
    if not path.exists():
        write_gguf(config, path)
    rates = compare(AutoAWQForCausalLM.from_quantized(folder, device_map="cpu"), path, args)

    cpu = check_cpu()
    print(f"{cpu['processor']}, {cpu['instruction_set']}, {torch.get_num_threads()} threads. Median tokens/s (range):")
    for name, engines in rates.items():
        print(name)
        for engine, runs in engines.items():
            print(f"{statistics.median(runs):9.1f} ({min(runs):.1f} to {max(runs):.1f})  {engine}")


if __name__ == "__main__":
    main()
