"""The norm, the activation, the rotary embedding and attention, on every device."""

import random

import pytest
import torch
from support import step_cases as cases
from support.matmuls import normal
from torch.nn import functional

from awq.errors import InputError
from awq.ops import activation, attention, dispatch, norm, rotary
from awq.ops.cuda_support import MAX_NORM_FEATURES, VECTOR_VALUES

MIXED = [(1, 1), (70, 70), (0, 5), (33, 300), (5, 2), (150, 150), (3, 0)]
DECODE = [(1, 700), (1, 1), (1, 0), (1, 64), (1, 1301)]


@pytest.mark.parametrize("features", [8, 576, 4096, 4104, 16384])
def test_norm(features, dtype, device):
    cases.check_norm(5, features, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("features", [MAX_NORM_FEATURES, MAX_NORM_FEATURES + VECTOR_VALUES])
def test_the_norms_kernel_has_the_limit_that_python_knows(features):
    before = dispatch.slow_calls()
    cases.check_norm(2, features, torch.float16, "cuda")
    assert (dispatch.slow_calls() > before) == (features > MAX_NORM_FEATURES)


@pytest.mark.parametrize("kind", activation.reference.KINDS)
@pytest.mark.parametrize("features", [8, 1032, 14336])
def test_gated_activation(features, kind, dtype, device):
    cases.check_activation(3, features, kind, dtype, device)


@pytest.mark.parametrize(("head_size", "rotated"), [(32, 32), (64, 16), (80, 30), (128, 128), (136, 68), (256, 256)])
def test_rotary(head_size, rotated, dtype, device):
    for interleaved in (False, True):
        for normed in (False, True):
            cases.check_rotary(head_size, rotated, interleaved, normed, dtype, device)


@pytest.mark.parametrize("head_size", [32, 64, 80, 96, 128, 160, 256])
@pytest.mark.parametrize("lengths", [MIXED, DECODE, [(2, 90), (4, 400)]], ids=["prefill", "decode", "few"])
def test_attention(lengths, head_size, dtype, device):
    rng = random.Random(head_size)
    for causal, window, softcap in [(True, 0, 0), (False, 0, 0), (True, 37, 0), (False, 100, 3.0), (True, 1, 50.0)]:
        group, key_heads = rng.choice([(1, 3), (4, 2), (3, 1), (7, 1), (20, 1)])
        case = cases.attention_case(lengths, group * key_heads, key_heads, head_size, dtype, device)
        first = cases.check_attention(case, causal, window, softcap)
    assert torch.equal(first, cases.check_attention(case, causal, window, softcap))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "lengths", [[(1, 40_000)], [(1, 300)] * 40, [(2100, 2100), (600, 3000)]], ids=["one", "batch", "prefill"]
)
def test_long_attention(lengths):
    cases.check_attention(cases.attention_case(lengths, 32, 8, 128, torch.float16, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("sequences", "longest"), [(16, 900), (33, 400), (70, 200), (1100, 9)])
def test_many_sequences_in_one_prefill(sequences, longest):
    rng = random.Random(sequences)
    queries = [rng.choice([0, 1, longest, *[rng.randint(1, longest)] * 4]) for _ in range(sequences)]
    case = cases.attention_case([(n, n + rng.choice([0, 70])) for n in queries], 32, 8, 64, torch.float16, "cuda")
    for window in (0, 50):
        cases.check_attention(case, window=window)


@pytest.mark.parametrize("slope", [0.002, 0.05, -0.05])
def test_scores_that_keep_rising_or_falling(slope, dtype, device):
    for lengths in ([(70, 1500)], [(1, 1500)]):
        q, keys, *rest = cases.attention_case(lengths, 2, 1, 64, dtype, device)
        q[..., 0], keys[:, 0, 0] = 8, slope * torch.arange(len(keys), device=device)
        cases.check_attention((q, keys, *rest))


def test_the_reference_is_torchs_attention():
    q, k, v = normal(9, 4, 32), normal(9, 2, 32, seed=1), normal(9, 2, 32, seed=2)
    heads = [tensor.repeat_interleave(4 // tensor.shape[1], 1).transpose(0, 1) for tensor in (q, k, v)]
    behind = torch.arange(9)[:, None] - torch.arange(9)
    expected = functional.scaled_dot_product_attention(*heads, (behind >= 0) & (behind < 4)).transpose(0, 1)
    indices = [cases.ints(numbers, "cpu") for numbers in ([0, 3], [0], [9])]
    found = cases.reference_attention(q[6:], k, v, *indices, 3, True, 4, 32**-0.5, 0)
    assert torch.allclose(found, expected[6:], atol=1e-5)


@pytest.mark.parametrize("lengths", [[5, 0, 40], [1024, 1024]])
def test_attention_on_host_lengths(lengths, dtype, device):
    q, keys, values = (normal(sum(lengths), h, 64, dtype=dtype, device=device, seed=s) for s, h in enumerate((2, 1, 1)))
    starts = [0, *torch.tensor(lengths).cumsum(0).tolist()]
    indices = [cases.ints(numbers, device) for numbers in (starts, starts[:-1], lengths)]
    expected = cases.reference_attention(q.float(), keys, values, *indices, 1024, True, 0, 0.125, 0)
    cases.assert_near(attention.attention(q, keys, values, lengths), expected, dtype)


def test_wild_indices_stay_inside_the_tensors(dtype, device):
    q, keys, values = (normal(n, 2, 32, dtype=dtype, device=device, seed=s) for s, n in enumerate((3, 50, 50)))
    indices = [cases.ints(n, device) for n in ([-7, 1, 2, 2**31 - 1], [-5, 40, 2**31 - 1], [2**31 - 1, 99, -3])]
    for max_queries in (1, 3):
        cases.check_attention((q, keys, values, *indices, max_queries))
    keys, values = (normal(128, 2, 32, dtype=dtype, device=device, seed=seed) for seed in (1, 2))
    for max_queries in (1, 3):
        cases.check_attention((q, keys, values, *indices, max_queries), pages=cases.ints([2**31 - 1, -9, 1], device))


@pytest.mark.gpu
def test_one_graph_serves_every_length():
    case = cases.attention_case([(1, 3000), (1, 3000)], 8, 2, 128, torch.float16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention.cached_attention(*case)
    for lengths in ([1, 3000], [65, 0], [2999, 1024]):
        case[5].copy_(torch.tensor(lengths))
        graph.replay()
        expected = cases.reference_attention(case[0].float(), *case[1:], True, 0, 128**-0.5, 0)
        cases.assert_near(out, expected, torch.float16)


@pytest.mark.gpu
def test_a_size_without_a_kernel_falls_back_with_one_warning(caplog):
    dispatch.warn_once.cache_clear()
    for _ in range(2):
        cases.check_norm(2, 100, torch.float16, "cuda")
        cases.check_attention(cases.attention_case([(3, 9)], 2, 1, 20, torch.float16, "cuda"))
    assert ["in steps of 8" in message for message in caplog.messages] == [True, True]


def test_the_ops_are_registered_correctly(device):
    x, weight = normal(3, 128, dtype=torch.float16, device=device), normal(128, device=device)
    index, table = cases.ints([0, 1, 2], device), normal(4, 32, device=device)
    keys, values = (x.new_zeros(4, 1, 32) for _ in range(2))
    q, *caches, query_starts, key_starts, key_lengths, longest = cases.attention_case(
        [(3, 9)], 2, 1, 32, x.dtype, device
    )
    caches = [cache.nan_to_num() for cache in caches]
    calls = {
        "rms_norm": (x, weight, 1e-5),
        "add_rms_norm": (x, x.clone(), weight, 1e-5),
        "gated_activation": (x, "silu"),
        "rotate_and_cache": (x, index, index, table, keys, values, False, None, None, 0.0),
        "cached_attention": (
            q,
            *caches,
            query_starts,
            key_starts,
            key_lengths,
            longest,
            True,
            0,
            1.0,
            0.0,
            None,
            weight[:2],
        ),
    }
    for name, arguments in calls.items():
        results = torch.library.opcheck(getattr(torch.ops.awq, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


def test_bad_arguments_never_reach_a_kernel():
    x, index = torch.ones(2, 96), cases.ints([0, 1], "cpu")
    q, cache = torch.ones(2, 3, 32), torch.ones(2, 1, 32)
    calls = {
        "`weight` must be": lambda: norm.rms_norm(x, torch.ones(95), 1e-5),
        "`residual` must be": lambda: norm.add_rms_norm(x, x.half(), x[0], 1e-5),
        "no gradient": lambda: norm.rms_norm(x.clone().requires_grad_(), x[0], 1e-5),
        "'relu'": lambda: activation.gated_activation(x, "relu"),
        "`slots` must be": lambda: rotary.rotate_and_cache(x, index, index.long(), x[:, :32], cache, cache),
        "even length up to 32": lambda: rotary.rotate_and_cache(x, index, index, x, cache, cache),
        "don't divide": lambda: attention.attention(q, q[:, :2], q[:, :2], [2]),
        "add up to 2": lambda: attention.attention(q, cache, cache, [1, 2]),
        "can't be negative": lambda: attention.attention(q, cache, cache, [2], window=-1),
        "`sinks` must be": lambda: attention.attention(q, cache, cache, [2], sinks=torch.ones(1)),
        "Raise max_queries": lambda: attention.cached_attention(q, cache, cache, index, index[:1], index[:1], 1),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
