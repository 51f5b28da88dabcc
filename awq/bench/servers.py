"""Starting awq's server and its peers', each on the same model and with the same room for its cache."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from _awq_vllm import METHOD
from awq.bench import llama_cpp
from awq.bench.generate import PLUGIN, VLLM_KERNELS
from awq.bench.random_model import save_random_model
from awq.bench.shapes import ModelShape
from awq.bench.spec import OURS
from awq.errors import AWQError, InputError

LLAMA_CPP = "llama.cpp"
NAME = "random"
START_SECONDS = 900
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}<s>"


def check_peer(peer: str, shape: ModelShape, device: torch.device) -> None:
    if peer in VLLM_KERNELS and not (device.type == "cuda" and find_spec("vllm")):
        raise InputError("The peer vllm needs a GPU and `pip install vllm`.")
    has_programs = find_spec("gguf") and all(map(shutil.which, ("llama-server", "llama-quantize")))
    if peer == LLAMA_CPP and not (has_programs and device.type == "cpu" and shape.model_type == "llama"):
        raise InputError(
            "The peer llama.cpp needs a Llama on the CPU, `pip install gguf`, and its programs on the PATH."
        )


def save_models(shape: ModelShape, folder: Path, device: torch.device, with_gguf: bool) -> None:
    save_random_model(shape, folder / NAME, device, quantized=True)
    core = Tokenizer(models.WordLevel({word: token for token, word in enumerate(shape.words())}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **names).save_pretrained(folder / NAME)
    if with_gguf:
        llama_cpp.write_quantized(shape, folder, ["Q4_0"])


@contextmanager
def serving(
    provider: str, shape: ModelShape, folder: Path, clients: int, longest: int, cache_tokens: int
) -> Iterator[str]:
    """The address of a server that is ready. Its log goes to stderr, and speculation is off."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ.copy()
    environment.pop("AWQ_API_KEY", None)
    command: list[object]
    if provider == OURS:
        command = [sys.executable, "-m", "awq", "serve", folder / NAME, "--name", NAME, "--draft-tokens", 0]
        command += ["--max-sequences", clients, "--cache-tokens", cache_tokens]
    elif provider == LLAMA_CPP:
        command = ["llama-server", "-m", folder / "Q4_0.gguf", "-ngl", 0, "-t", torch.get_num_threads(), "-lv", 1]
        command += ["--parallel", clients, "--ctx-size", clients * longest, "--jinja", "--chat-template", TEMPLATE]
    else:
        environment.update(VLLM_DISABLED_KERNELS=VLLM_KERNELS[provider], VLLM_NO_USAGE_STATS="1")
        token_bytes = 2 * shape.layers * shape.key_heads * shape.head_size * torch.bfloat16.itemsize
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", folder / NAME]
        command += ["--served-model-name", NAME, "--max-model-len", longest, "--max-num-seqs", clients]
        # With the cache's size given, the share is only what must be free at the start.
        command += ["--kv-cache-memory-bytes", cache_tokens * token_bytes, "--gpu-memory-utilization", 0.3]
        command += ["--disable-uvicorn-access-log", *(["--quantization", METHOD] if provider == PLUGIN else [])]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    with subprocess.Popen(words, env=environment, stdout=2, stdin=subprocess.DEVNULL) as process:
        try:
            wait_until_ready(provider, process, address := f"http://127.0.0.1:{port}")
            yield address
        finally:
            process.send_signal(signal.SIGTERM)


def wait_until_ready(provider: str, process: "subprocess.Popen[bytes]", address: str) -> None:
    direct, end = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < end:
        with suppress(OSError), direct.open(f"{address}/health", timeout=1):
            return
        time.sleep(0.2)
    raise AWQError(f"The server of {provider} didn't start. Its log is above.")
