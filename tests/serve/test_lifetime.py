"""Starting, failing and stopping, and a model that only transformers runs."""

import multiprocessing
import os
import re
import signal
import socket
import sys
import threading

import pytest
import torch
from support.checkpoints import load
from support.engines import expected_logits, prompts_of
from support.servers import save_chat_model, serving, wait_for

from awq.cli import main
from awq.engine.model import Decoder
from awq.engine.request import Request
from awq.serve.settings import ModelSettings

_, _ = map(pytest.importorskip, ("uvicorn", "llguidance"))

from awq.serve.messages import Abort, Submit  # noqa: E402
from awq.serve.worker import EngineWorker  # noqa: E402

COMPLETIONS = "/v1/completions"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_another_architecture_is_served_behind_a_key_until_sigterm_drains_it(tmp_path):
    folder, (prompt,) = save_chat_model(tmp_path, "starcoder2"), prompts_of(9)
    model = load(folder).model
    with serving(folder, tmp_path / "log", key="sesame") as server:
        assert "transformers' slower loop" in server.log()
        statuses = [server.ask(path, Authorization="Bearer open")[0] for path in ("/v1/models", "/metrics", "/health")]
        assert statuses == [401, 401, 200]

        asked = {"prompt": prompt, "temperature": 0, "max_tokens": 6, "echo": True, "logprobs": 0, "ignore_eos": True}
        (choice,) = server.ask(COMPLETIONS, asked)[1]["choices"]
        text = model.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=[])[0].tolist()
        expected = expected_logits(model, text[:1], text[1:]).log_softmax(1)[range(14), text[1:]]
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)
        reply = server.ask(COMPLETIONS, {"prompt": "a", "n": 2, "grammar": "start: /[xy]{3}/"})[1]
        assert [bool(re.fullmatch("[xy]{3}", choice["text"])) for choice in reply["choices"]] == [True] * 2

        long = {"prompt": "a", "max_tokens": 300, "n": 2, "ignore_eos": True}
        with server.connect() as dropped:
            server.send(dropped, COMPLETIONS, {**long, "n": 100})
            wait_for(lambda: server.metric("waiting"))
        server.wait_until_idle()
        with server.connect() as connection:
            server.send(connection, COMPLETIONS, long)
            wait_for(lambda: server.metric("waiting"))
            server.process.terminate()
            assert b'"completion_tokens":600' in connection.getresponse().read()
        assert server.process.wait(60) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="finds the engine's process in /proc")
def test_the_server_ends_with_its_engine_and_says_so(folder, tmp_path):
    with (
        serving(folder, tmp_path / "log", "--draft", folder.parent / "source") as server,
        server.connect() as connection,
    ):
        server.send(connection, COMPLETIONS, {"prompt": "a", "max_tokens": 500, "n": 100, "ignore_eos": True})
        wait_for(lambda: server.metric("running"))
        os.kill(server.processes()[-1], signal.SIGKILL)
        assert connection.getresponse().status == 500
        assert server.process.wait(60) == 1
        assert "The engine's process has ended" in server.log()


def test_a_step_that_fails_ends_only_the_latest_request(folder, monkeypatch):
    def forward(decoder, x, *rest):
        if len(x) > 100:
            raise torch.cuda.OutOfMemoryError("out of memory")
        return original(decoder, x, *rest)

    original, (ours, theirs), updates = Decoder.forward, multiprocessing.Pipe(), []
    monkeypatch.setattr(Decoder, "forward", forward)
    worker = EngineWorker(ModelSettings(str(folder), "tiny", {}, None, None, None, 1024, 4), theirs)
    thread = threading.Thread(target=worker.run)
    thread.start()
    with ours:
        ours.recv()
        ours.send(Submit(range(2), [Request([5], 40), Request([6] * 200, 5)], None))
        ours.send(Submit(range(2, 3), [Request([7], 40)], "start: missing"))
        ours.send(Abort([99]))
        while sum(update.finish is not None for update in updates) < 3:
            updates += ours.recv()[0]
    thread.join()
    assert {update.id: update.finish for update in updates} == {0: "length", 1: "error", 2: "error"}
    assert sum(len(update.tokens) for update in updates) == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--api-key", ""], "key is empty"),
        (["--adapter", "./folder"], "a name and a folder"),
        (["--adapter", "a=b", "--adapter", "a=c"], "names that differ"),
        (["--allow-origin", "*"], "isn't an origin"),
        (["--port", "70000"], "Can't listen"),
    ],
)
def test_bad_options_are_refused_before_loading(capsys, monkeypatch, options, message):
    monkeypatch.delenv("AWQ_API_KEY", raising=False)
    assert main(["serve", "./nowhere", *options]) == 1
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./nowhere", "--port", str(taken.getsockname()[1])]) == 1
    assert "Choose another" in capsys.readouterr().err


def test_the_commands_take_an_adapter_a_draft_a_system_message_and_sampling(folder, adapter, tmp_path, capsys):
    def run(*options):
        status = main(["generate", str(folder), "--prompt", "a river", "--max-new-tokens", "12", *map(str, options)])
        return status, *capsys.readouterr()

    status, greedy, log = run()
    assert status == 0 and "cut short after 12 tokens" in log and "slower loop" not in log
    assert run("--draft", folder.parent / "source")[1] == run("--temperature", 0, "--draft-tokens", 0)[1] == greedy
    assert run("--top-k", 1)[1] == greedy
    sampled = run("--temperature", 1.5, "--seed", 1)[1]
    assert run("--temperature", 1.5, "--seed", 1)[1] == sampled
    status, tuned, log = run("--adapter", adapter)
    assert status == 0 and "slower loop" not in log
    assert len({greedy, sampled, tuned, run("--system", "Be brief.")[1]}) == 4

    assert "Give a folder that peft saved" in run("--adapter", tmp_path)[2]
    other = save_chat_model(tmp_path, "phi3")
    assert main(["generate", str(other), "--prompt", "a", "--adapter", str(adapter)]) == 1
    assert "doesn't fit this model" in capsys.readouterr().err
