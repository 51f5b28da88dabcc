"""`vllm serve` with the flag, as users start it."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from support.checkpoints import load, logits, needing_from_hub
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model
from transformers import AutoTokenizer

from _awq_vllm import METHOD
from awq.bench.servers import wait_until_ready


@contextmanager
def serving(folder, environment, options):
    openai = pytest.importorskip("openai")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--served-model-name", "model"]
    for key, value in (options | {"host": "127.0.0.1", "port": port}).items():
        given = [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
        command += [f"--{key.replace('_', '-')}", *given]
    with subprocess.Popen(command, env=environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as process:
        try:
            wait_until_ready("vLLM", process, address := f"http://127.0.0.1:{port}")
            yield openai.OpenAI(base_url=f"{address}/v1", api_key="none")
        finally:
            process.terminate()


def assert_is_greedy(client, model, prompt, count):
    """Each token is the model's best, or as good as tied with it."""
    extras = {"return_token_ids": True, "ignore_eos": True}
    answer = client.completions.create(model="model", prompt=prompt, max_tokens=count, temperature=0, extra_body=extras)
    tokens = answer.choices[0].token_ids
    expected = logits(model, torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1]
    assert len(tokens) == count and (expected.amax(1) - expected[range(count), tokens]).max() < 0.05


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_serves_our_greedy_answer(environment, usual_options, tmp_path, ranks):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    quantize_folder(save_tiny(tmp_path / "source", tiny_model(hidden_size=128, head_dim=32).half()), tmp_path / "out")
    options = usual_options | {"quantization": METHOD, "tensor_parallel_size": ranks}
    with serving(tmp_path / "out", environment, options) as client:
        assert_is_greedy(client, load(tmp_path / "out"), [5, 6, 7, 8], 12)


@pytest.mark.parametrize("flag", [{"quantization": METHOD}, pytest.param({}, marks=pytest.mark.gpu)], ids=str)
def test_a_trained_model_answers_alike_with_the_flag_and_without(environment, usual_options, tmp_path, flag):
    with needing_from_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct"):
        quantize_folder(name, tmp_path / "out", samples=4)
    prompt = AutoTokenizer.from_pretrained(tmp_path / "out")("The tallest mountain is").input_ids
    with serving(tmp_path / "out", environment, usual_options | flag) as client:
        assert_is_greedy(client, load(tmp_path / "out"), prompt, 32)
