"""Requests that share the engine get what they would alone."""

import random
from dataclasses import replace

import pytest
import torch
from support.engines import (
    TOLERANCE,
    answers_of,
    assert_greedy,
    engine_of,
    expected_logits,
    prompts_of,
    run_all,
    small_model,
)

from awq.engine import generation
from awq.engine.generation import inference
from awq.engine.request import Request, SamplingParams
from awq.errors import InputError

SAMPLINGS = [
    SamplingParams(),
    SamplingParams(temperature=1.0, seed=1),
    SamplingParams(temperature=0.7, top_k=5, top_p=0.9, seed=2, repetition_penalty=1.3),
    SamplingParams(frequency_penalty=0.7, presence_penalty=0.4, logit_bias={9: 3.0}),
]


@pytest.fixture
def model(device):
    return small_model(device, max_position_embeddings=512)


@pytest.fixture(params=[(), ("cpu", "cuda")], ids=["waiting", "ahead"])
def _both_ways(request, monkeypatch):
    monkeypatch.setattr(generation, "RUNS_AHEAD_ON", request.param)


@pytest.mark.usefixtures("_both_ways")
def test_greedy_answers_survive_joining_leaving_and_preemption(model):
    engine, rng, (shared,) = engine_of(model, cache_tokens=448, max_sequences=5), random.Random(0), prompts_of(70)
    engine.scheduler.chunk_tokens, prompts, answers = 48, [], []
    with inference(model.device):
        while len(prompts) < 14 or engine.sequences:
            if len(prompts) < 14 and rng.random() < 0.4:
                prompts.append(rng.choice([shared, []]) + prompts_of(rng.randint(1, 60), seed=len(prompts))[0])
                engine.add(len(answers), Request(prompts[-1], 40))
                answers.append([])
            for update in engine.step():
                answers[update.id] += update.tokens
                if update.id % 5 == 4 and len(answers[update.id]) > 10:
                    engine.abort(update.id)
    assert engine.load.preemptions > 0 and engine.load.cache_use == 0
    for id, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        assert (len(answer) < 40) == (id % 5 == 4)
        assert_greedy(model, [prompt], torch.tensor([prompt + answer]), len(answer))


@pytest.mark.usefixtures("_both_ways")
def test_each_request_is_sampled_its_own_way():
    model = small_model("cpu", max_position_embeddings=512)
    requests = [Request(prompt, 30, each) for prompt, each in zip(prompts_of(50, 60, 55, 40), SAMPLINGS, strict=True)]
    alone = [answers_of(engine_of(model, max_draft=0), [request])[0] for request in requests]
    crowded = engine_of(model, cache_tokens=320)
    assert answers_of(crowded, requests) == alone
    assert crowded.load.preemptions > 0


def test_the_penalties_are_openais(model):
    def penalized(ids, scores):
        counts = ids[0, 20:].bincount(minlength=scores.shape[1])
        return scores - 0.7 * counts - 0.4 * (counts > 0) + 3.0 * (torch.arange(scores.shape[1]) == 9)

    (prompt,) = prompts_of(20)
    (answer,) = answers_of(engine_of(model), [Request(prompt, 60, SAMPLINGS[3])])
    assert_greedy(model, [prompt], torch.tensor([prompt + answer]), 60, penalized)


@pytest.mark.usefixtures("_both_ways")
def test_logprobs_cover_the_prompt_and_the_answer_whatever_is_cached(model):
    engine, (prompt, other) = engine_of(model, cache_tokens=320), prompts_of(150, 60)
    engine.scheduler.chunk_tokens, slack = 50, 8 * TOLERANCE[model.dtype]
    request = Request(prompt, 5, SAMPLINGS[2], logprobs=3, scores_prompt=True)
    for _ in range(2):
        plain, updates, single = run_all(engine, [Request(other, 9), request, replace(request, prompt=[5], logprobs=0)])
        answer = [token for update in updates for token in update.tokens]
        found = updates[0].prompt_logprobs + [each for update in updates for each in update.logprobs]
        expected = expected_logits(model, prompt[:1], prompt[1:] + answer).log_softmax(1)
        for token, (own, likeliest), row in zip(prompt[1:] + answer, found, expected, strict=True):
            assert own == pytest.approx(row[token].item(), abs=slack)
            assert [value for _, value in likeliest] == pytest.approx(row.topk(3).values.tolist(), abs=slack)
            assert [value for _, value in likeliest] == pytest.approx([row[t].item() for t, _ in likeliest], abs=slack)
        assert (plain[0].logprobs, single[0].prompt_logprobs, single[0].logprobs[0].likeliest) == (None, [], [])


def test_a_second_turn_reuses_the_first_and_its_answer(model):
    engine, (prompt,) = engine_of(model), prompts_of(100)
    text = prompt + answers_of(engine, [Request(prompt, 40)])[0] + [5]
    (updates,) = run_all(engine, [Request(text, 1)])
    assert updates[0].reused == 128
    assert_greedy(model, [text], torch.tensor([text + updates[0].tokens]), 1)


class Failing:
    """A grammar that allows every token, until it fails."""

    def __init__(self, method):
        self.method, self.calls = method, 0

    def mask(self):
        return self._call("mask", b"\xff" * 36)

    def advance(self, token):
        return self._call("advance", False)

    def _call(self, method, result):
        self.calls += method == self.method
        if self.calls == 3:
            raise InputError("It is too complex.")
        return result


@pytest.mark.usefixtures("_both_ways")
def test_one_requests_failure_ends_no_other(model):
    model.model.embed_tokens.weight[1] = torch.nan
    engine, (prompt,), updates = engine_of(model), prompts_of(9), []
    request = Request(prompt, 8, SamplingParams(logit_bias={1: -100.0}))
    with inference(model.device):
        for id, constraint in enumerate([None, Failing("mask"), Failing("advance")]):
            engine.add(id, request, constraint)
        engine.add(3, Request([5, 1, 6], 8))
        while engine.sequences:
            updates += engine.step()
    errors = {update.id: update.error[:18] for update in updates if update.error}
    assert errors == {1: "It is too complex.", 2: "It is too complex.", 3: "The model's logits"}
    assert_greedy(model, [prompt], torch.tensor([prompt + [t for u in updates if u.id == 0 for t in u.tokens]]), 8)


def test_the_context_is_no_longer_than_a_fixed_cache(model):
    engine = engine_of(model, cache_tokens=128)
    assert [updates[-1].finish for updates in run_all(engine, [Request([5] * 120, 50)] * 2)] == ["length"] * 2
    with pytest.raises(InputError, match="context holds 128"):
        engine.add(0, Request([5] * 128, 1))
