import io
import json
import logging
import subprocess
import sys

import pytest
import torch
from support.checkpoints import editing_json, editing_tensors, load
from support.foreign import twins
from support.tiny import tiny_model, tiny_tokenizer

from awq.cli import _inert_logs, main
from awq.cli.answers import Printer
from awq.support.messages import get_logger

SMALL = ["--samples", 4, "--seq-len", 32]


@pytest.mark.parametrize("self_written", [False, True])
def test_quantize_eval_generate(awq, source, text_file, tmp_path, device, self_written):
    calib = [] if self_written else ["--calib", text_file]
    status, out, err = awq("quantize", source, tmp_path / "out", *calib, "--samples", 8, "--device", device)
    assert (status, out) == (0, "")
    assert "2/2" in err and "Saved" in err

    status, out, _ = awq("eval", tmp_path / "out", "--reference", source, "--text", text_file, *SMALL, "--json")
    result = json.loads(out)
    assert status == 0 and 0 < result["kl"] < 0.2 and 0.5 < result["top1"] <= 1
    assert result["perplexity"] == pytest.approx(result["reference_perplexity"], rel=0.3)

    status, out, _ = awq("generate", tmp_path / "out", "--prompt", "a river", "--max-new-tokens", 12)
    assert status == 0 and out.strip()


def test_eval_generate_and_chat_with_rounded_inputs(awq, text_file, tmp_path, monkeypatch):
    packed, dense = twins(tmp_path, format="w4a8", model=tiny_model(head_dim=32))
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "[{{ messages[0].content }}]"
    tokenizer.save_pretrained(packed)
    for cache in ([], ["--kv-bits", 8]):
        status, out, _ = awq("eval", packed, "--reference", dense, "--text", text_file, *SMALL, *cache, "--json")
        assert status == 0 and 1e-6 < json.loads(out)["kl"] < 0.01

    status, answer, _ = awq("generate", packed, "--prompt", "a river", "--max-new-tokens", 9)
    assert status == 0 and answer.strip()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a river\n")))
    assert awq("chat", packed, "--max-new-tokens", 9)[:2] == (0, answer)


@pytest.mark.parametrize(("template", "prompt"), [(None, "a river"), ("[{{ messages[0].content }}]", "[a river]")])
def test_generate_prints_the_models_answer_alone(awq, checkpoint, template, prompt):
    tokenizer, model = tiny_tokenizer(), load(checkpoint, "auto")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(checkpoint)
    input_ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    answer = tokenizer.decode(model.generate(input_ids, max_new_tokens=9)[0, len(prompt) :], skip_special_tokens=True)
    assert awq("generate", checkpoint, "--prompt", "a river", "--max-new-tokens", 9)[:2] == (0, answer + "\n")


def test_generate_streams_a_model_that_asks_for_beams(awq, checkpoint):
    with editing_json(checkpoint / "generation_config.json") as generation:
        generation["num_beams"] = 4
    assert awq("generate", checkpoint, "--prompt", "a river", "--max-new-tokens", 3)[0] == 0


@pytest.mark.parametrize(
    ("prompt", "message"), [(" ", "prompt is empty"), ("x" * 128, "context holds 128"), ("caf\udce9", "UTF-8")]
)
def test_a_bad_prompt(refused, quantized, prompt, message):
    assert message in refused("generate", quantized, "--prompt", prompt)


def test_a_broken_generation_config_or_chat_template(refused, checkpoint):
    with editing_json(checkpoint / "generation_config.json") as generation:
        generation.update(do_sample=True, temperature=-1.0)
    assert "generation_config.json" in refused("generate", checkpoint, "--prompt", "a")
    (checkpoint / "chat_template.jinja").write_text("{% if")
    assert "chat template fails" in refused("generate", checkpoint, "--prompt", "a")


def test_a_missing_tokenizer(refused, checkpoint):
    (checkpoint / "tokenizer.json").unlink()
    assert "has no tokenizer" in refused("generate", checkpoint, "--prompt", "a")


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "quantize a",
        "quantize a b --samples 0",
        "generate a",
        "quantize a b --max-kl nan",
        "quantize a b --max-kl=-1",
    ],
)
def test_bad_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())


def test_the_real_process_exits_with_one_line(tmp_path):
    command = [sys.executable, "-m", "awq", "quantize", "a", "b", "--group-size", "7"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)


def test_neither_a_file_nor_a_model_can_command_the_terminal(awq, checkpoint, tmp_path, capsys):
    hostile = "\x1b]0;title\x07\x9b2J\r"
    with editing_tensors(checkpoint) as tensors:
        tensors[hostile] = torch.ones(1)
    err = awq("generate", checkpoint, "--prompt", "a")[2]
    assert "\\x1b]0;title\\x07\\x9b2J\\x0d" in err and not set(err) & set("\x1b\x07\x9b\r")

    printer = Printer(tokenizer := tiny_tokenizer())
    printer.put(torch.tensor([[1]]))  # the prompt
    for token in tokenizer(f"a\tb{hostile}\n").input_ids:
        printer.put(torch.tensor([token]))
    assert capsys.readouterr().out == "a\tb\\x1b]0;title\\x07\\x9b2J\n"


def test_logs_are_inert_for_any_handler(caplog):
    get_logger("awq.hf").warning("%s is odd", "\x1b[2J")
    with _inert_logs():
        logging.getLogger("another.library").warning("%s is odd", "\x1b[2J")
    assert caplog.messages == ["\\x1b[2J is odd"] * 2
