"""The speed of `generate` on the CPU beside llama.cpp's, in turns and on the same threads."""

import json
import shutil
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from awq.auto import AutoAWQForCausalLM
from awq.bench.random_model import CONTEXT, WEIGHT_SPREAD, save_random_model
from awq.bench.report import Report
from awq.bench.shapes import FIRST_WORD, ModelShape
from awq.bench.spec import OURS
from awq.errors import AWQError, InputError
from awq.hf.devices import CPU

PROGRAMS = ("llama-bench", "llama-quantize")
FLASH_ATTENTION = (0, 1)  # both are timed, and the faster counts


def run(
    shape: ModelShape, types: Sequence[str], head_bits: int, prompt: int, tokens: int, rounds: int
) -> Iterator[Report]:
    """Median tokens a second, of a prompt and of decoding after it. llama-bench samples nothing, and awq is greedy."""
    if not (find_spec("gguf") and all(map(shutil.which, PROGRAMS))):
        raise InputError(f"This needs `pip install gguf`, and llama.cpp's {' and '.join(PROGRAMS)} on the PATH.")
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_quantized(shape, folder, types)
        sizes = {f"llama.cpp {kind}": (folder / f"{kind}.gguf").stat().st_size for kind in types}
        sizes[OURS] = save_random_model(shape, folder / OURS, CPU, quantized=True, head_bits=head_bits)
        model = AutoAWQForCausalLM.from_quantized(folder / OURS, device_map="cpu")
        _time_awq(model, prompt, 2)  # llama-bench warms up too
        rates: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for _ in range(rounds):
            rates[OURS].append(_time_awq(model, prompt, tokens))
            for kind in types:
                rates[f"llama.cpp {kind}"].append(_time_llama_cpp(folder / f"{kind}.gguf", prompt, tokens))
    for provider, runs in rates.items():
        prefill, decode = map(statistics.median, zip(*runs, strict=True))
        rows = {"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}
        yield {"provider": provider, "megabytes": sizes[provider] / 1e6, **rows}


class _Arrivals(list[float]):
    """A streamer that notes when the prompt and then each token arrive."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def _time_awq(model: AutoAWQForCausalLM, prompt: int, tokens: int) -> tuple[float, float]:
    input_ids, arrivals = torch.randint(model.config.vocab_size, (1, prompt)), _Arrivals([time.perf_counter()])
    settings = {"do_sample": False, "max_new_tokens": tokens + 1, "min_new_tokens": tokens + 1, "pad_token_id": 0}
    settings["prompt_lookup_num_tokens"] = 0  # random weights repeat themselves
    model.generate(input_ids, attention_mask=torch.ones_like(input_ids), streamer=arrivals, **settings)
    start, _, first, *_, last = arrivals
    return prompt / (first - start), tokens / (last - first)


def _time_llama_cpp(path: Path, prompt: int, tokens: int) -> tuple[float, float]:
    def rate(*test: object) -> float:
        common = ("-m", path, "-o", "json", "-r", 1, "-ngl", 0, "-t", torch.get_num_threads())
        outputs = (_output_of("llama-bench", *common, "-fa", flash, *test) for flash in FLASH_ATTENTION)
        return max(json.loads(output)[0]["avg_ts"] for output in outputs)

    return rate("-p", prompt, "-n", 0), rate("-p", 0, "-n", tokens, "-d", prompt)


def write_quantized(shape: ModelShape, folder: Path, types: Sequence[str]) -> None:
    """A file TYPE.gguf for each type."""
    _write_gguf(shape, folder / "F16")
    for kind in types:
        _output_of("llama-quantize", folder / "F16", folder / f"{kind}.gguf", kind, torch.get_num_threads())
    (folder / "F16").unlink()


def _write_gguf(shape: ModelShape, path: Path) -> None:
    """A Llama of that shape, in float16."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([word if token < FIRST_WORD else f"\u2581{word}" for token, word in enumerate(shape.words())])
    writer.add_token_types(
        [gguf.TokenType.CONTROL] * FIRST_WORD + [gguf.TokenType.NORMAL] * (shape.vocabulary - FIRST_WORD)
    )
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)

    noise, ones = torch.randn(1 << 22).mul_(WEIGHT_SPREAD).half().numpy(), np.ones(shape.hidden, dtype=np.float32)
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_size, shape.key_heads * shape.head_size
    sizes = {
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
    }
    sizes |= dict.fromkeys(("ffn_gate", "ffn_up"), (shape.intermediate, hidden)) | {
        "ffn_down": (hidden, shape.intermediate)
    }
    block = {"attn_norm": ones, "ffn_norm": ones} | {name: np.resize(noise, size) for name, size in sizes.items()}
    tensors = {"token_embd": np.resize(noise, (shape.vocabulary, hidden)), "output_norm": ones}
    if not shape.tied:
        tensors["output"] = tensors["token_embd"]
    tensors |= {f"blk.{layer}.{name}": tensor for layer in range(shape.layers) for name, tensor in block.items()}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _output_of(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise AWQError(f"{command[0]} failed: {' '.join(result.stderr.split())[-300:]}")
    return result.stdout
