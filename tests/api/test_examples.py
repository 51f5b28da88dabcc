import io
import re
import runpy
import sys
from pathlib import Path

import pytest
from support.checkpoints import load, logits, relative_error
from support.tiny import save_tiny, tiny_model, tiny_tokenizer

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

pytestmark = pytest.mark.skipif(not EXAMPLES.is_dir(), reason="needs the examples beside the tests")


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        capsys.readouterr()
        variables = runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out, variables

    return run


def add_chat_template(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    tokenizer.save_pretrained(folder)


def test_every_example_is_run_here():
    assert [path.name for path in EXAMPLES.glob("*.py") if f'"{path.name}"' not in Path(__file__).read_text()] == []


def test_the_quickstart_reports_and_can_run_again(example, checkpoint, tmp_path):
    source = save_tiny(tmp_path / "source", tiny_model(max_position_embeddings=512))
    add_chat_template(source)
    output, _ = example("quickstart.py", source, checkpoint)  # an earlier run's output
    assert "MB before" in output and "Answer" in output
    assert 0 < float(re.search(r"KL +([\d.]+)", output)[1]) < 0.2


def test_quantizing(example, source, text_file, tmp_path):
    example("quantize.py", source, tmp_path / "plain")
    example("custom_calibration.py", source, tmp_path / "custom", text_file, text_file)
    for name in ("plain", "custom"):
        assert 0 < relative_error(logits(load(tmp_path / name)), logits(tiny_model())) < 0.5


def test_the_chat_prints_each_answer_and_remembers_it(example, checkpoint, monkeypatch):
    add_chat_template(checkpoint)
    monkeypatch.setattr(sys, "stdin", io.StringIO("a river\na stone\n"))
    output, variables = example("streaming_chat.py", checkpoint, "--max-new-tokens", 8)
    first, second = (message["content"] for message in variables["chat"][1::2])
    assert first and output == f"{first}\n{second}\n"
    assert variables["prompt"] == f"[a river][{first}][a stone]"


def test_with_transformers(example, quantized):
    output, _ = example("with_transformers.py", quantized, "the river")
    assert output.startswith("the river") and len(output) > 20


def test_lora(example, quantized, text_file, tmp_path):
    pytest.importorskip("peft")
    output, _ = example("lora.py", quantized, text_file, tmp_path, "--steps", 15)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 15 and max(losses[-3:]) < min(losses[:3])
    assert (tmp_path / "adapter_model.safetensors").is_file()
