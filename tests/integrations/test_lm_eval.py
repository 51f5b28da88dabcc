import json
import socket
import sys
from functools import partialmethod

import pytest
from support.checkpoints import load, logits
from support.tiny import prose, tiny_tokenizer

datasets = pytest.importorskip("datasets")
tasks = pytest.importorskip("lm_eval.tasks")

COMMAND = "import awq, lm_eval.__main__ as m; m.cli_evaluate()"  # as in docs/integrations.md


def test_lm_eval_scores_a_checkpoint_on_a_local_task(quantized, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    without_its_own = partialmethod(tasks.TaskManager.__init__, include_defaults=False)  # thousands of files to read
    monkeypatch.setattr(tasks.TaskManager, "__init__", without_its_own)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("local files need no network"))
    rows = [{"question": prose(seed, 5) + ".", "choices": ["river", "stone"], "answer": seed % 2} for seed in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    options = ["--model_args", f"pretrained={quantized}", "--tasks", tmp_path / "task.yaml", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["-c", *map(str, [*options, "--log_samples", "--output_path", tmp_path / "out"])])
    exec(COMMAND, {})

    model, tokenizer, right = load(quantized), tiny_tokenizer(), 0
    [samples], [results] = (tmp_path.glob(f"out/*/{name}_*") for name in ("samples", "results"))
    for row, line in zip(rows, samples.read_text("utf-8").splitlines(), strict=True):
        scores = []
        for choice in row["choices"]:
            tokens = tokenizer(f"{row['question']} {choice}", return_tensors="pt").input_ids
            likelihoods = logits(model, tokens)[0, :-1].log_softmax(-1).gather(1, tokens.T[1:])
            scores.append(likelihoods[-len(choice) - 1 :].sum().item())
        assert [float(score) for score, _ in json.loads(line)["filtered_resps"]] == pytest.approx(scores, rel=1e-3)
        right += scores.index(max(scores)) == row["answer"]
    assert json.loads(results.read_bytes())["results"]["local"]["acc,none"] == right / len(rows)
