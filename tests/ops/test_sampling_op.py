import pytest
import torch
from support.every_plan import gpu_dtypes
from support.sampling_cases import check_random_rows, inputs_of, sampled
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from awq.errors import InputError
from awq.ops import dispatch
from awq.ops.sampling.rows import NO_TOKEN, SamplingRow

WARPERS = {  # in the order in which transformers applies them
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}
DRAWS = 6000


@pytest.fixture(autouse=True)
def _no_slow_path():
    before = dispatch.slow_calls()
    yield
    assert dispatch.slow_calls() == before


def assert_drawn_from(tokens, expected):
    counts = torch.tensor(tokens).bincount(minlength=len(expected))
    assert counts[expected == 0].sum() == 0
    assert ((counts - len(tokens) * expected).abs() <= 4 * (len(tokens) * expected).sqrt() + 3).all()


@pytest.mark.parametrize(("rows", "vocabulary"), [(60, 1), (200, 7), (200, 1025), (100, 5003), (24, 128256)])
def test_the_kernel_draws_what_the_reference_does(device, rows, vocabulary):
    for seed, dtype in enumerate([torch.float32, *(gpu_dtypes() if device == "cuda" else [torch.bfloat16])]):
        check_random_rows(rows, vocabulary, dtype, device, seed)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 1},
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
    rows = [SamplingRow(seed, 1.0, prompt_length=3, text_length=3)._replace(**settings) for seed in range(DRAWS)]
    assert_drawn_from(sampled(logits.repeat(DRAWS, 1).to(device), inputs_of(rows, 512, device, prompt)), expected)


def test_the_noise_of_neighbouring_positions_and_seeds_is_independent(device):
    rows = [SamplingRow(seed, 1.0, text_length=length) for seed in range(100) for length in range(100)]
    tokens = torch.tensor(sampled(torch.zeros(len(rows), 4, device=device), inputs_of(rows, 4, device))).view(100, 100)
    for grid in (tokens, tokens.T):
        assert_drawn_from((4 * grid[::2] + grid[1::2]).flatten().tolist(), torch.full((16,), 1 / 16))


def test_the_presence_and_frequency_penalties_count_the_answer_alone(device):
    logits, text = torch.tensor([[3.0, 2.9, 2.5, 0.0]], device=device), [2, 2, 0, 1, 0]
    for settings, token in [
        ({"frequency_penalty": 0.05}, 0),
        ({"frequency_penalty": 0.15}, 1),
        ({"presence_penalty": 0.45}, 0),
        ({"presence_penalty": 0.55}, 2),
    ]:
        row = SamplingRow(prompt_length=2, text_length=5, **settings)
        assert sampled(logits, inputs_of([row], 4, device, text)) == [token]


def test_top_k_keeps_exactly_k_of_equal_scores(device):
    rows = [SamplingRow(seed, 1.0, top_k=3) for seed in range(100)]
    assert set(sampled(torch.zeros(100, 5000, device=device), inputs_of(rows, 5000, device))) == {0, 1, 2}


@pytest.mark.parametrize("temperature", [0.0, 1e-42, 1.0])
def test_only_a_row_with_no_sound_score_fails(device, temperature):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[0, nan, 1], [-nan, 0, 1], [inf, 0, 1], [-inf] * 3, [-inf, -3e38, -inf]], device=device)
    assert sampled(logits, inputs_of([SamplingRow(temperature=temperature)] * 5, 3, device)) == [*[NO_TOKEN] * 4, 1]


def test_settings_for_another_number_of_rows_are_refused():
    with pytest.raises(InputError, match="settings"):
        sampled(torch.zeros(2, 5), inputs_of([SamplingRow()], 5, "cpu"))
