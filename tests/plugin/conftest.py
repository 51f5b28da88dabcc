import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import support.tiny
import torch

SUPPORT = Path(support.tiny.__file__).parent
CPU_ENTRY_POINTS = """
[vllm.platform_plugins]
cpu_stand_in = support.vllm_on_cpu:platform
[vllm.general_plugins]
cpu_stand_in = support.vllm_on_cpu:register
"""


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """That of a process which runs vLLM."""
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM: run scripts/vllm_tests.py")
    folder = tmp_path_factory.mktemp("vllm")
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CACHE_ROOT": str(folder / "cache")}
    variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    variables |= {"PYTHONPATH": os.pathsep.join([str(folder), str(SUPPORT.parent), os.environ.get("PYTHONPATH", "")])}
    if not torch.cuda.is_available():
        (package := folder / "cpu_stand_in-0.dist-info").mkdir()
        (package / "METADATA").write_text("Name: cpu_stand_in\nVersion: 0\n")
        (package / "entry_points.txt").write_text(CPU_ENTRY_POINTS)
        variables["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    return {**os.environ, **variables}


@pytest.fixture(scope="session")
def usual_options(environment):
    """On a GPU, vLLM compiles the model and captures graphs, as it does for users."""
    options = {"dtype": "float16", "max_model_len": 64, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**26}
    options["gpu_memory_utilization"] = 0.02  # what must be free at the start, so that tests can share a card
    if not torch.cuda.is_available():
        options |= {"enforce_eager": True, "max_num_batched_tokens": 64}
        options["compilation_config"] = {"custom_ops": ["none"]}
    return options


@pytest.fixture
def vllm(environment, usual_options, tmp_path):
    """Runs `support.vllm_job`. Gives its result, or None if it failed, and its log."""

    def run(model, prompts, tokens=4, **options):
        ranks = options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1)
        if 0 < torch.cuda.device_count() < ranks:
            pytest.skip(f"needs {ranks} GPUs")
        result = tmp_path / "result.json"
        job = {"model": model, "prompts": prompts, "tokens": tokens, "result": result, "skip_tokenizer_init": True}
        command = [sys.executable, "-m", "support.vllm_job", json.dumps(job | usual_options | options, default=str)]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        return None if done.returncode else json.loads(result.read_text()), done.stdout + done.stderr

    return run
