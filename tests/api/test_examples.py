import re
import runpy
import sys
from pathlib import Path

import pytest
from support.tiny import save_tiny, tiny_model, tiny_tokenizer

QUICKSTART = Path(__file__).resolve().parents[2] / "examples" / "quickstart.py"


@pytest.mark.skipif(not QUICKSTART.is_file(), reason="needs the examples beside the tests")
def test_the_quickstart_reports_and_can_run_again(checkpoint, tmp_path, monkeypatch, capsys):
    source, tokenizer = save_tiny(tmp_path / "source", tiny_model(max_position_embeddings=512)), tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(source)
    monkeypatch.setattr(sys, "argv", ["quickstart.py", str(source), str(checkpoint)])  # an earlier run's output
    runpy.run_path(str(QUICKSTART))
    output = capsys.readouterr().out
    assert "MB before" in output and "Answer" in output
    assert 0 < float(re.search(r"KL +([\d.]+)", output)[1]) < 0.2
