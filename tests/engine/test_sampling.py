import pytest
import torch
from support.engines import assert_greedy, left_padded, prompts_of, small_model
from transformers import (
    RepetitionPenaltyLogitsProcessor,
)

from awq.engine.mirror.generate import MirroredEngine


@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_the_repetition_penalty_covers_the_prompt_and_the_answer(device, penalty):
    model, prompts = small_model(device, vocab_size=2048), prompts_of(30, 4)
    engine = MirroredEngine(model)
    for rows in (prompts, prompts[::-1]):  # the second call must not remember the first's tokens
        output = engine.generate(**left_padded(rows, device), max_new_tokens=30, repetition_penalty=penalty)
        assert_greedy(model, rows, output, 30, RepetitionPenaltyLogitsProcessor(penalty))


@pytest.mark.parametrize("settings", [{"top_k": 5, "top_p": 0.9}, {"top_k": 0}, {"top_k": 0, "top_p": 0.95}], ids=str)
def test_the_seed_decides_the_text(device, settings):
    engine = MirroredEngine(small_model(device, vocab_size=2048))

    def sample(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        inputs = left_padded(prompts_of(5), device)
        return engine.generate(**inputs, do_sample=True, max_new_tokens=12, num_return_sequences=2, **settings).tolist()

    first, following = sample(1), sample()
    assert first[0] != first[1]
    assert first != following
    assert sample(2) != first
    assert (sample(1), sample()) == (first, following)


def test_steps_that_ran_ahead_leave_no_trace_in_the_random_state(device):
    engine, inputs = MirroredEngine(small_model(device)), left_padded(prompts_of(5), device)

    def sample(**settings):
        torch.manual_seed(0)
        return engine.generate(**inputs, do_sample=True, **settings)[0].tolist(), torch.rand(3, device=device).tolist()

    text, after = sample(max_new_tokens=6)
    end = text.index(text[-1], 5) + 1
    assert sample(max_new_tokens=60, eos_token_id=text[-1]) == (text[:end], after)


@pytest.mark.parametrize(
    "settings",
    [{"suppress_tokens": list(range(200))}, {"sequence_bias": [[[7], 6.0], [[9], -3.0]], "suppress_tokens": [8]}],
    ids=["suppressed", "biased"],
)
def test_biases_mean_what_they_do_to_transformers(said, settings):
    model, inputs = small_model("cpu"), {**left_padded(prompts_of(8, 5), "cpu"), "max_new_tokens": 9}
    output = MirroredEngine(model).generate(**inputs, **settings)
    assert torch.equal(output, model.generate(**inputs, **settings))
    assert not torch.equal(output, model.generate(**inputs))
    assert said() == []
