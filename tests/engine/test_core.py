"""The engine's core alone, on weights that no transformers model holds."""

import pkgutil
import subprocess
import sys

import pytest
import torch
from support.engines import answers_of
from torch import nn

import awq.engine
from awq.engine.generation import Engine, EngineOptions, inference
from awq.engine.request import Request
from awq.engine.weights import Architecture, LayerWeights, MLPWeights, ModelWeights, Rotary
from awq.errors import InputError
from awq.modules.fused import FusedLinear

CPU = torch.device("cpu")


def test_the_core_imports_nothing_of_transformers():
    modules = pkgutil.iter_modules(awq.engine.__path__, "awq.engine.")
    core = [module.name for module in modules if module.name != "awq.engine.mirror"]
    assert "awq.engine.generation" in core
    barred = ["transformers", "awq.hf", "awq.engine.mirror"]
    code = f"import sys; sys.modules.update(dict.fromkeys({barred})); import {', '.join(core)}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def engine():
    def linear(inputs, outputs):
        return FusedLinear([nn.Linear(inputs, outputs, bias=False)], None)

    def table(_, positions):
        angles = positions[:, None] * 0.5 ** torch.arange(16)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    torch.manual_seed(0)
    architecture = Architecture(hidden_size=64, vocabulary=50, key_heads=1, head_size=32, context=12, norm_eps=1e-6)
    norm, mlp = torch.ones(64), MLPWeights(linear(64, 192), "silu", linear(96, 64))
    layer = LayerWeights("full", 0, 32**-0.5, norm, linear(64, 128), linear(64, 64), norm, mlp)
    rotary, embeddings = Rotary(table, spans=(12,)), torch.randn(50, 64)
    with inference(CPU):
        weights = ModelWeights(architecture, CPU, torch.float32, rotary, embeddings, (layer,), norm, linear(64, 50))
        yield Engine(weights, EngineOptions())


def test_it_decodes_greedily_until_the_context_is_full(engine):
    prompts = [[1, 2, 3, 4, 5], [6, 7]]
    answers = answers_of(engine, [Request(prompt, max_new_tokens=100) for prompt in prompts])
    assert list(map(len, answers)) == [7, 10]
    for prompt, answer in zip(prompts, answers, strict=True):
        text = prompt + answer
        assert engine.logits(text).argmax(1)[len(prompt) - 1 : -1].tolist() == text[len(prompt) :]


def test_it_refuses_a_prompt_that_fills_the_context(engine):
    with pytest.raises(InputError, match="context holds 12"):
        engine.add(0, Request([1] * 12, max_new_tokens=1))
