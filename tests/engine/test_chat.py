import io
import json
import signal
import sys

import pytest
import torch
from support.tiny import tiny_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from awq.cli import answers, main
from awq.engine.model import Decoder
from awq.engine.scheduler import Scheduler

TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}<s>"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(checkpoint, capsys, monkeypatch):
    """Runs the command on some input. Gives its status, output and log, and each turn's prompt and cached length."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(checkpoint)
    turns, admit = [], Scheduler._admit

    def watching(scheduler, sequence):
        assert admit(scheduler, sequence)
        turns.append((tokenizer.decode(sequence.tokens), sequence.cached))
        return True

    monkeypatch.setattr(Scheduler, "_admit", watching)
    monkeypatch.setattr("awq.auto.resolve_device", lambda _: torch.device("cpu"))  # its heads are too small for a GPU

    def run(data, tokens=4):
        monkeypatch.setattr(
            sys, "stdin", Terminal(data) if isinstance(data, str) else io.TextIOWrapper(io.BytesIO(data))
        )
        capsys.readouterr()
        return main(["chat", str(checkpoint), "--max-new-tokens", str(tokens)]), *capsys.readouterr(), turns

    return run


def test_turns_build_on_each_other_and_on_the_cache(chat):
    river = "a river, " * 7 + "a river"
    status, out, _, turns = chat(f"\ufeff{river}\r\n\r\ncafé\r\n/clear\r\nstone\r\n/exit\r\nunread\r\n".encode())
    assert (status, len(turns)) == (0, 3)
    assert turns[0] == (f"<s>{river}</s><s>", 0)
    first = turns[1][0].removeprefix(turns[0][0]).removesuffix("</s><s>café</s><s>")
    assert first
    assert out.startswith(first + "\n")
    assert turns[1][1] == 64
    assert turns[2] == ("<s>stone</s><s>", 0)


def test_the_commands_have_the_context_that_yarn_gives(chat, checkpoint):
    config = json.loads((checkpoint / "config.json").read_text())
    key = "rope_parameters" if "rope_parameters" in config else "rope_scaling"
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
    (checkpoint / "config.json").write_text(json.dumps({**config, key: {**(config.get(key) or {}), **yarn}}))
    assert chat(b"a" * 200)[0] == main(["generate", str(checkpoint), "--prompt", "a" * 200]) == 0
    assert "context holds 256" in chat(b"a" * 300)[2]


def test_old_turns_are_dropped_when_the_context_fills(chat):
    status, _, log, turns = chat("\n".join(letter * 45 for letter in "abc").encode())
    assert status == 0
    assert "forgets the oldest" in log
    assert turns[2][0].startswith("<s>" + "b" * 45)


@pytest.mark.parametrize(("data", "message"), [(b"a" * 200, "context holds 128"), (b"caf\xe9", "UTF-8")])
def test_a_bad_line_ends_a_piped_chat(chat, data, message):
    status, out, log, _ = chat(data + b"\nmore\n")
    assert (status, out) == (1, "")
    assert message in log


@pytest.mark.parametrize(("presses", "cached"), [(1, 64), (2, 0)])
def test_a_person_keeps_the_chat_after_a_long_message_and_ctrl_c(chat, monkeypatch, presses, cached):
    logits, calls, first = Decoder.logits, [], "first" * 14

    def interrupted(*arguments):
        calls.append(None)
        for _ in range(presses if len(calls) == 2 else 0):
            signal.raise_signal(signal.SIGINT)
        return logits(*arguments)

    monkeypatch.setattr(Decoder, "logits", interrupted)
    status, _, log, turns = chat(f"{first}\n" + "a" * 200 + "\nsecond\n")
    assert (status, len(turns), log.count("cut short")) == (0, 2, 1)
    assert "Shorten it" in log
    assert turns[1][0].startswith(f"<s>{first}</s>")
    assert turns[1][0].endswith("<s>second</s><s>")
    assert turns[1][1] == cached


def test_a_model_without_a_template_is_refused(quantized, capsys):
    assert main(["chat", str(quantized)]) == 1
    assert "no chat template" in capsys.readouterr().err


def pieces_printed(tokenizer, tokens, capsys):
    printer, pieces = answers.Printer(tokenizer), []
    printer.put(torch.tensor([[1]]))
    for token in tokens:
        printer.put(torch.tensor([token]))
        pieces.append(capsys.readouterr().out)
    printer.end()
    return [*filter(None, pieces), capsys.readouterr().out]


def test_a_character_split_across_tokens_is_printed_whole(capsys):
    tokenizer, text = tiny_tokenizer(), "é 山🙂,\nx"
    assert pieces_printed(tokenizer, tokenizer.encode(text), capsys) == [*text, "\n"]


def test_an_answer_that_ends_within_a_character_shows_that(capsys):
    tokenizer = tiny_tokenizer()
    assert pieces_printed(tokenizer, tokenizer.encode("a山")[:-1], capsys) == ["a", "\ufffd\n"]


@pytest.mark.parametrize(
    ("tokens", "pieces"),
    [
        ("▁a <s> ▁b <0xE5> <0xB1> <0xB1> <0xE5> <0xB1> <0xB1> ▁a", ["a", " b", "山", "山", " a", "\n"]),
        ("▁a <0x0A> <0xB1> ▁a ▁b", ["a", "\n", "\ufffd a", " b", "\n"]),
        ("▁a <0xE5>", ["a", "\ufffd\n"]),
    ],
    ids=["whole characters", "a stray byte", "cut short"],
)
def test_sentencepiece_keeps_its_spaces_and_its_bytes(capsys, tokens, pieces):
    vocabulary = ["▁a", "▁b", "<s>", "<0xE5>", "<0xB1>", "<0x0A>"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    assert pieces_printed(tokenizer, map(vocabulary.index, tokens.split()), capsys) == pieces
