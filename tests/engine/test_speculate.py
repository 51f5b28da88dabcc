"""Drafts change how many steps a text takes, and never the text."""

import copy

import pytest
import torch
from support.engines import answers_of, assert_greedy, engine_of, left_padded, prompts_of, small_model, watch_steps

from awq.engine import generation, speculate
from awq.engine.mirror.generate import MirroredEngine
from awq.engine.request import Request, SamplingParams
from awq.engine.sequence import TokenSequence
from awq.engine.speculate import PromptLookup

FEW_TOKENS = {5: 30.0, 6: 30.0}  # so that the text often repeats itself


@pytest.fixture
def cheap_drafts(monkeypatch):
    """A GPU's costs, and a draft model that costs little."""
    monkeypatch.setitem(speculate.TOKENS_A_READ, "cpu", speculate.TOKENS_A_READ["cuda"])
    monkeypatch.setattr(speculate, "_work", lambda decoder: 100 ** len(decoder.weights.layers))


def smaller(model):
    draft = copy.deepcopy(model)
    draft.config.num_hidden_layers = 1
    return draft


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize("drafter", ["lookup", "lookup ahead", "model"])
def test_the_sampled_text_is_the_same(monkeypatch, drafter):
    monkeypatch.setattr(generation, "RUNS_AHEAD_ON", ("cpu",) if "ahead" in drafter else ())
    model = small_model("cpu")
    samplings = [
        SamplingParams(logit_bias=FEW_TOKENS),
        SamplingParams(temperature=0.5, seed=3, logit_bias=FEW_TOKENS),
        SamplingParams(temperature=0.5, top_p=0.9, frequency_penalty=0.05, logit_bias=FEW_TOKENS),
    ]
    requests = [Request(prompt, 90, each) for prompt, each in zip(prompts_of(50, 9, 30), samplings, strict=True)]
    requests.append(Request([5] * 40, 50, samplings[0], frozenset({5, 6}), min_new_tokens=20))
    engine = engine_of(model, smaller(model) if drafter == "model" else None)
    assert answers_of(engine, requests) == answers_of(engine_of(model, max_draft=0), requests)
    assert 20 < engine.load.accepted < engine.load.drafted


@pytest.mark.usefixtures("cheap_drafts")
def test_generate_takes_an_assistant_whose_vocabulary_is_padded_otherwise(device, said, monkeypatch):
    model, prompts, steps = small_model(device), prompts_of(9, 4), watch_steps(monkeypatch)
    engine, inputs = MirroredEngine(model), {**left_padded(prompts, device), "max_new_tokens": 60}
    for size in (260, 300):
        assistant = smaller(model)
        assistant.resize_token_embeddings(size, mean_resizing=False)
        steps.clear()
        assert_greedy(model, prompts, engine.generate(**inputs, assistant_model=assistant.eval()), 60)
        assert any(piece.samples > 1 for _, pieces in steps for piece in pieces)
    assert said() == []


def test_a_text_that_repeats_takes_few_steps_unless_lookup_is_off(device, monkeypatch):
    engine, steps = MirroredEngine(small_model(device)), watch_steps(monkeypatch)
    inputs = {"input_ids": torch.full((1, 9), 5, device=device), "max_new_tokens": 100, "sequence_bias": [[[5], 99.0]]}
    assert engine.generate(**inputs).tolist() == [[5] * 109]
    assert len(steps) < 30
    steps.clear()
    engine.generate(**inputs, prompt_lookup_num_tokens=0)
    assert len(steps) == 100


def decoding(tokens):
    sequence = TokenSequence(0, Request(tokens, 1000), 4096)
    sequence.cached, sequence.span = len(tokens) - 1, 4096
    return sequence


@pytest.fixture
def lookup():
    return PromptLookup(engine_of(small_model("cpu")).decoder)


def test_lookup_follows_the_longest_match_and_then_the_latest(lookup):
    phrase = list(range(10, 22))
    sequence = decoding([*phrase, 1, 1, 1, *phrase, 2, 3, 4, *phrase[-3:], 5, 5, *phrase])
    assert lookup.drafts([sequence], lambda *_: True)[sequence][:3] == [2, 3, 4]
    assert lookup.drafts([sequence], lambda *_: False) == {}


def test_lookup_backs_off_after_misses_and_in_a_crowd(lookup):
    text = [*range(10, 30), 1, *range(10, 18)]
    sequence = decoding(text)
    for _ in range(10):
        if not (lengths := lookup.lengths([sequence])):
            break
        lookup.learn(sequence, lengths[sequence], 0)
    assert lookup.drafted > 0 and not lengths
    assert not lookup.lengths([decoding(text), *(decoding(list(range(30))) for _ in range(20))])
