"""What the benchmarks of whole models report, never how fast anything is."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from support.checkpoints import load, logits
from support.servers import save_chat_model
from support.tiny import prose, save_tiny, tiny_model, token_ids

from awq.bench import drafts, quality, texts
from awq.bench.random_model import save_random_model
from awq.bench.shapes import MODELS, ExpertShape
from awq.cli import main

SHORT = ["--model", "tiny", "--context", "8", "--new-tokens", "3", "--prefill", "16", "--repeats", "1"]
MIXTURE = replace(MODELS["tiny"], model_type="qwen3_moe", experts=ExpertShape(4, 2, 128))


@pytest.fixture
def rows(capsys):
    def run(*arguments):
        assert main(["bench", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["rows"]

    return run


@pytest.mark.parametrize("shape", [MODELS["tiny"], replace(MODELS["tiny"], tied=True), MIXTURE])
def test_a_random_checkpoint_loads_and_runs(shape, tmp_path):
    save_random_model(shape, tmp_path / "model", torch.device("cpu"), quantized=True)
    assert logits(load(tmp_path / "model"), token_ids(1, 4)).std() > 0


def test_generate_times_each_provider_on_each_batch(rows, device):
    found = rows(
        "generate", *SHORT, "--scheme", "w4a16", "w4a8", "--peers", "transformers", "--sample", "--device", device
    )
    assert [row.pop("provider") for row in found] == ["awq w4a16", "awq w4a8", "transformers"]
    assert all(list(row)[:3] == ["prefill_ms", "tokens_per_second_at_1", "tokens_per_second_at_16"] for row in found)
    assert ["bus_share_at_16" in row for row in found] == [device == "cuda", False, False]


def test_generate_times_a_quantized_head(rows, device):
    (row,) = rows("generate", *SHORT, "--head-bits", 6, "--device", device)
    assert row["provider"] == "awq w4a16"


def test_a_step_reads_the_weights_that_it_uses_the_head_and_the_cache():
    llama, qwen = MODELS["llama-3-8b"], MODELS["qwen3-30b-a3b"]
    assert llama.step_bytes(1, 0, 16) == 6_979_321_856 * 4.25 / 8 + 2 * 128256 * 4096
    assert llama.step_bytes(16, 100, 4) - llama.step_bytes(1, 0, 4) == 16 * 100 * 2**17
    assert qwen.step_bytes(1, 0, 16) == pytest.approx(2.07e9, rel=0.01)


def test_serve_times_each_crowd_and_a_chat(rows):
    for package in ("aiohttp", "uvicorn", "llguidance"):
        pytest.importorskip(package)
    *crowds, chat = rows(
        "serve", "--model", "tiny", "--clients", 1, 3, "--prompt", 16, "--new-tokens", 8, "--chat", 100
    )
    assert [row["clients"] for row in crowds] == [1, 3]
    assert all(
        0 < row["first_token_ms"] <= row["first_token_p99_ms"] and row["tokens_per_second"] > 0 for row in crowds
    )
    assert list(chat) == ["provider", "clients", "first_turn_ms", "second_turn_ms"]


def test_drafts_times_both_tasks(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(drafts, "FILES", drafts.FILES[:1])
    found = rows("drafts", save_chat_model(tmp_path, context=1024), "--new-tokens", 3, "--repeats", 1)
    assert [row["task"] for row in found] == ["edit", "prose"]
    assert all(row["ratio"] == row["with_drafts"] / row["tokens_per_second"] for row in found)


def test_quantize_measures_a_whole_run(rows, device):
    (row,) = rows(
        "quantize",
        "--model",
        "tiny",
        "--layers",
        2,
        "--samples",
        2,
        "--seq-len",
        16,
        "--effort",
        "fast",
        "--device",
        device,
    )
    assert 0 < row["block_seconds"] < row["total_seconds"]
    assert ("gpu_gb" in row) == (device == "cuda")


def test_quality_ranks_the_steps_and_the_caches(rows, tmp_path, monkeypatch, device):
    monkeypatch.setattr(quality, "TEST_SAMPLES", 4)
    monkeypatch.setattr(texts, "MODULES", ("heapq",))
    source = save_tiny(tmp_path / "source", tiny_model(head_dim=32))
    for seed, name in enumerate(("calib", "text")):
        (tmp_path / name).write_text(prose(seed), encoding="utf-8")
    files = "--calib", tmp_path / "calib", "--text", tmp_path / "text"
    found = rows(
        "quality", source, *files, "--steps", "nearest", "default", "--kv-bits", 4, "--seq-len", 32, "--device", device
    )
    kl = {(row["step"], row.get("kv_bits")): row["kl"] for row in found}
    assert 0 < kl["default", None] < kl["nearest", None] / 2
    assert kl["default", None] < kl["default", 4]
    (sized,) = rows(
        "quality", source, *files, "--steps", "fast", "--size", "140kB", "--seq-len", 32, "--device", device
    )
    assert 0.97 * 0.14 < sized["megabytes"] <= 0.14 and 0 < sized["kl"] < kl["default", None]


@pytest.mark.skipif(not shutil.which("llama-bench"), reason="needs llama.cpp's programs on the PATH")
def test_llama_cpp_is_timed_beside_awq(rows):
    pytest.importorskip("gguf")
    found = rows("llama-cpp", "--model", "tiny", "--prompt", 8, "--new-tokens", 2, "--repeats", 1)
    assert [row["provider"] for row in found if row["decode_tokens_per_second"] > 0] == ["awq", "llama.cpp Q4_0"]
    assert found[0]["megabytes"] < found[1]["megabytes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "--model", "mixtral-8x7b", "--scheme", "w4a8"], "only the scheme w4a16"),
        (["generate", "--head-bits", "4", "--peers", "transformers"], "w4a16 alone"),
        (["generate", "--peers", "vllm", "--device", "cpu"], "needs a GPU"),
        (["llama-cpp"], "on the PATH"),
    ],
)
def test_what_cant_run_is_refused_at_once(arguments, message, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err
