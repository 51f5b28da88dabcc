"""A sample of the sweep behind docs/models.md."""

import importlib
from pathlib import Path

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ROOT = Path(__file__).parents[2]
SAMPLE = ("gpt_neo", "granite", "rwkv", "xlnet", "mamba2", "hrm_text", "jetmoe")


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("sweep")


@pytest.mark.parametrize("model_type", SAMPLE)
def test_the_manual_has_what_the_sweep_finds(sweep, model_type):
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        pytest.skip("this transformers lacks it")
    name = f"`{model_type}`"
    (found,) = (line for line in sweep.table([sweep.sweep_one(model_type)]).splitlines() if name in line)
    (stated,) = (line for line in sweep.MARKED.search(sweep.PAGE.read_text("utf-8"))[0].splitlines() if name in line)
    assert found.split(" | ")[:2] == stated.split(" | ")[:2]
