import pytest
import torch
from support.engines import assert_greedy, left_padded, prompts_of, small_model
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from awq.engine.mirror.generate import MirroredEngine
from awq.engine.sampler import Sampler, SamplingParams

WARPERS = {  # in the order in which transformers applies them
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}
DRAWS = 3000


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 1},
        {"top_k": 3},  # in two stages
        {"top_k": 7},
        {"top_k": 5000, "top_p": 0.6},
        {"top_p": 0.0},
        {"min_p": 0.2},
        {"repetition_penalty": 0.8, "top_k": 4},
        {"repetition_penalty": 1.5, "temperature": 2.0, "top_k": 20, "top_p": 0.8, "min_p": 0.3},
    ],
    ids=str,
)
def test_tokens_have_transformers_distribution(device, settings):
    torch.manual_seed(0)
    logits = torch.randn(1, 512) * 2.5
    prompt = logits.topk(6).indices[0, ::2].tolist()
    warpers = LogitsProcessorList(warper(settings[name]) for name, warper in WARPERS.items() if name in settings)
    expected = warpers(torch.tensor([prompt]), logits.clone()).softmax(1)[0]

    sampler = Sampler(SamplingParams(do_sample=True, **settings), DRAWS, 512, torch.float32, torch.device(device))
    tokens = torch.empty(DRAWS, 1, dtype=torch.int64, device=device)
    sampler.reset([prompt] * DRAWS)
    sampler.advance()
    sampler.choose(logits.repeat(DRAWS, 1).to(device), out=tokens)
    counts = tokens.cpu().flatten().bincount(minlength=512)
    assert counts[expected == 0].sum() == 0
    assert ((counts - DRAWS * expected).abs() <= 4 * (DRAWS * expected).sqrt() + 3).all()


def test_two_stages_find_the_largest_even_in_one_block(device):
    logits = torch.randn(3, 4096, generator=torch.Generator().manual_seed(0)).to(device)
    logits[1, 64:96] += 10
    logits[2, :4000] = -torch.inf
    sampler = Sampler(SamplingParams(do_sample=True, top_k=20), 3, 4096, torch.float32, torch.device(device))
    for found, expected in zip(sampler._top_k(logits), logits.topk(20), strict=True):
        assert torch.equal(found, expected)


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
