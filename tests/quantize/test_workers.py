"""Two processes on loopback, with the variables that torchrun would give them."""

import os
import signal
import socket
import sys
import time

import pytest
from support.architectures import build
from support.checkpoints import contents, load
from support.gguf_models import read_back, save_source, tiny
from support.runs import command, divergence, finish, start
from support.tiny import prose, save_tiny
from support.torch_limits import needs_gloo

from awq.cli import main
from awq.quantize.job import Job

pytestmark = needs_gloo


def worker(folder, arguments, dies_after):
    """Each has a folder of its own, as if on another machine."""
    os.chdir(folder)
    solve = Job.solve

    def solve_or_die(self, index, *rest):
        if dies_after and index == 1:
            while not dies_after.exists():
                time.sleep(0.01)
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return solve(self, index, *rest)

    Job.solve = solve_or_die
    with (folder / "log").open("w", encoding="utf-8", buffering=1) as sys.stderr:
        command("quantize", *arguments)


def launch(folder, *arguments, victim=None):
    """One worker for each list of arguments. Returns their exit codes and their logs."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": len(arguments)}
    if sys.platform == "linux":
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if sys.platform == "win32":
        shared["USE_LIBUV"] = 0  # torch 2.4 to 2.6 ask for libuv there, and were built without it
    first_block = folder / "0" / "out.partial" / "awq-state" / "streams-00000.safetensors"
    processes = []
    for rank, own in enumerate(arguments):
        (folder / str(rank)).mkdir(parents=True, exist_ok=True)
        dies_after = first_block if rank == victim else None
        processes.append(start(worker, folder / str(rank), own, dies_after, RANK=rank, LOCAL_RANK=rank, **shared))
    return finish(*processes), [(folder / str(rank) / "log").read_text("utf-8") for rank in range(len(arguments))]


@pytest.fixture
def settings(tmp_path):
    """Enough tokens for two batches, so that each worker has one."""
    (tmp_path / "text.txt").write_bytes(prose(0, words=1500).encode())
    return ["--calib", str(tmp_path / "text.txt"), "--samples", "128", "--seq-len", "32"]


@pytest.mark.parametrize(("architecture", "more"), [("llama", ""), ("qwen2_moe", ""), ("llama", "--size 6bpw")])
def test_two_workers_do_as_well_as_one(architecture, more, settings, tmp_path, device):
    original = build(architecture)
    source, settings = save_tiny(tmp_path / "source", original), [*settings, "--device", device, *more.split()]
    assert main(["quantize", str(source), str(tmp_path / "alone"), *settings]) == 0
    codes, logs = launch(tmp_path, *[[source, "out", *settings]] * 2)
    assert codes == [0, 0] and "on 2 workers" in logs[0], logs
    assert list(contents(tmp_path / "1")) == ["log"] and "awq:" not in logs[1]
    alone, together = (divergence(load(out), original) for out in (tmp_path / "alone", tmp_path / "0" / "out"))
    assert together == pytest.approx(alone, rel=0.15)


def test_two_workers_write_one_gguf_file(settings, tmp_path):
    pytest.importorskip("gguf")
    source = save_source(tmp_path / "source", hidden_size=256, head_dim=64)
    settings, original = (
        [*settings, "--device", "cpu", "--size", "5bpw", "--effort", "fast"],
        tiny(hidden_size=256, head_dim=64),
    )
    assert main(["quantize", str(source), str(tmp_path / "alone.gguf"), *settings]) == 0
    codes, logs = launch(tmp_path, *[[source, "out.gguf", *settings]] * 2)
    assert codes == [0, 0] and list(contents(tmp_path / "1")) == ["log"], logs
    alone, together = (
        divergence(read_back(tmp_path / out, original), original) for out in ("alone.gguf", "0/out.gguf")
    )
    assert together == pytest.approx(alone, rel=0.15)


def test_the_job_resumes_after_either_worker_is_killed(source, settings, tmp_path):
    arguments = [[source, "out", *settings, "--device", "cpu"]] * 2
    assert launch(tmp_path / "unbroken", *arguments)[0] == [0, 0]
    for victim in (1, 0):
        codes, logs = launch(tmp_path / "broken", *arguments, victim=victim)
        assert codes[victim] and codes[1 - victim] == 1 and "Lost another worker" in logs[1 - victim], logs
    codes, logs = launch(tmp_path / "broken", *arguments)
    assert codes == [0, 0] and "Resuming after 1 of 2 blocks" in logs[0], logs
    assert contents(tmp_path / "broken" / "0" / "out") == contents(tmp_path / "unbroken" / "0" / "out")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [([], ["--group-size", 32], "Another worker has the group size"), (["--calib", "no.txt"], [], "no file")],
)
def test_all_stop_if_one_is_refused(source, tmp_path, first, second, message):
    codes, logs = launch(tmp_path, *([source, "out", "--device", "cpu", *own] for own in (first, second)))
    assert codes == [1, 1] and all(message in log for log in logs), logs
    assert list(contents(tmp_path / "0")) == ["log"]


@pytest.mark.gpu
def test_a_worker_with_a_gpu_to_itself_runs_on_nccl(source, settings, tmp_path):
    codes, logs = launch(tmp_path, [source, "out", *settings])
    assert codes == [0] and "Saved" in logs[0], logs
