"""What every instruction set must get right in the kernels around the matmul. See cpu_checks.py."""

import math
import random

import torch
from support import kv_cases, sampling_cases
from support.cpu_checks import assert_same, torch_threads
from support.experts import PER_CHANNEL, Layer, check_route
from support.matmuls import normal
from support.step_cases import paged, reference_attention

from awq.ops import activation, attention, kv, moe, norm, qk_norm, rotary, shared_expert
from awq.ops.cpu_support import DTYPES
from awq.ops.head import Head
from awq.ops.kv_cache import LayerCache

CHECKS = []
INT32 = torch.iinfo(torch.int32)


def check(function):
    CHECKS.append(function)
    return function


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(actual, expected, atol=1e-5):
    """To one rounding, and what fp32 sums lose on values near 1."""
    rtol = torch.finfo(actual.dtype).eps + 2e-6
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def cache(slots, heads, size, dtype, seed):
    """Slot by slot, head by head, or with gaps, by the seed."""
    if seed % 3 == 0:
        return normal(slots, heads, size, dtype=dtype, seed=seed)
    if seed % 3 == 1:
        return normal(heads, slots, size, dtype=dtype, seed=seed).transpose(0, 1)
    return normal(slots, heads + 1, size + 3, dtype=dtype, seed=seed)[:, 1:, 1:-2]


@check
def norms():
    for dtype in DTYPES:
        for tokens, features in [(1, 1), (3, 7), (2, 64), (5, 577), (40, 2051)]:
            x, weight = normal(tokens, features, dtype=dtype), normal(features, seed=1)
            assert_close(norm.rms_norm(x, weight, 0.1), norm.reference.rms_norm(x, None, weight, 0.1))
            residual, expected = (normal(tokens, features, dtype=dtype, seed=2) * 300 for _ in range(2))
            y = norm.add_rms_norm(x, residual, weight, 1e-6)
            assert_close(y, norm.reference.rms_norm(x, expected, weight, 1e-6))
            assert_same(residual, expected)


@check
def norms_over_all_queries_and_keys():
    for dtype in DTYPES:
        for tokens, queries, keys, limit in [(1, 1, 1, 0.0), (3, 21, 7, 0.5), (40, 1024, 128, 0.0), (2, 64, 64, 2.0)]:
            qkv = normal(tokens, queries + 2 * keys, dtype=dtype) * 3
            qkv[0, -1] = math.nan
            arguments = (qkv, normal(queries, seed=1), normal(keys, seed=2), 0.1, limit)
            assert_close(qk_norm.norm_queries_and_keys(*arguments), qk_norm.reference.norm_queries_and_keys(*arguments))


@check
def shared_experts_and_routing():
    for dtype in DTYPES:
        for tokens, hidden, count, top_k in [(1, 1, 1, 1), (3, 50, 7, 7), (19, 1100, 70, 4), (70, 16, 256, 8)]:
            check_route(tokens, hidden, count, top_k, tokens > 10, dtype)
            x, shared, routed = (normal(tokens, hidden, dtype=dtype, seed=seed) for seed in range(3))
            tensors = (x, normal(1, hidden, dtype=dtype, seed=3) * hidden**-0.5, shared, routed)
            expected = shared_expert.reference.add_shared_expert(*(tensor.float() for tensor in tensors))
            assert_close(shared_expert.add_shared_expert(*tensors), expected.to(dtype))


@check
def experts_with_any_indices_and_threads():
    rng = random.Random(0)
    shapes = [(64, 32, 32), (50, 21, PER_CHANNEL), (544, 32, 32), (64, 320, 64), (17, 3, PER_CHANNEL)]
    for seed, (tokens, shape) in enumerate(zip([7, 20, 1, 3, 200], shapes, strict=True)):
        layer, activation = Layer(3, *shape), rng.choice(["silu", "gelu_tanh"])
        x, indices, weights = layer.inputs(tokens, 3, DTYPES[(seed + 2) % 3], seed)
        indices[:, 0] = ints(*rng.choices([0, 1, 1, 2, -1, 3, INT32.min, INT32.max], k=tokens))
        with torch_threads(1):
            expected = layer.check(x, indices, weights, activation)
        with torch_threads(3):
            assert_same(moe.experts(x, indices, weights, layer.stack, activation), expected)
        assert not moe.experts(x, indices * 0 - 1, weights, layer.stack).any()


@check
def activations_over_the_whole_range():
    extremes = torch.tensor([0.0, -0.0, 86.5, -86.5, 1e4, -1e4, 1e30, -1e30, math.inf, math.nan])
    gate = torch.cat([torch.linspace(-100, 100, 2001), normal(500), extremes])
    for dtype in DTYPES:
        gate_up = torch.cat([gate.expand(15, -1), normal(15, len(gate))], dim=1).to(dtype)
        for kind in activation.reference.KINDS:
            expected = activation.reference.gated_activation(gate_up, kind)
            finite = gate_up[0, : len(gate)] < math.inf  # torch's own kernels disagree on infinities
            actual = activation.gated_activation(gate_up, kind)
            assert_close(actual[:, finite], expected[:, finite], atol=2e-6)
            assert not actual[:, ~finite].isfinite().any()


@check
def rotations_with_any_indices():
    rng = random.Random(0)
    for seed in range(40):
        dtype, size, key_heads = rng.choice(DTYPES), rng.choice([2, 6, 32, 64, 81]), rng.randint(1, 3)
        tokens, heads = rng.choice([1, 5, 90]), rng.randint(1, 9)
        qkv = normal(tokens, (heads + 2 * key_heads) * size, dtype=dtype, seed=seed)
        positions = ints(*rng.choices([*range(-1, 12), INT32.min, INT32.max], k=tokens))
        slots = ints(*rng.sample([*range(-3, 93), INT32.min, INT32.max], k=tokens))
        cos_sin = normal(11, 2 * rng.choice([size // 2, rng.randint(1, size // 2)]), seed=seed)
        settings = (rng.random() < 0.5, *(rng.choice([None, normal(size, seed=i)]) for i in (1, 2)), 1e-3)
        found, wanted = ([cache(90, key_heads, size, dtype, seed + i) for i in (0, 1)] for _ in range(2))
        found_q = rotary.rotate_and_cache(qkv, positions, slots, cos_sin, *found, *settings)
        wanted_q = rotary.reference.rotate_and_cache(qkv, positions, slots, cos_sin, LayerCache(*wanted), *settings)
        for actual, expected in zip((found_q, *found), (wanted_q, *wanted), strict=True):
            assert_close(actual, expected)


def assert_attends(*arguments):
    assert_close(attention.cached_attention(*arguments), reference_attention(*arguments))


@check
def attention_of_random_shapes():
    rng = random.Random(0)
    for seed in range(50):
        dtype, size = rng.choice(DTYPES), rng.choice([1, 7, 32, 64, 80, 136])
        key_heads, group = rng.randint(1, 2), rng.choice([1, 3, 4, 7])
        most = rng.choice([1, 1, 3, 40])
        queries = [rng.randint(0, most) for _ in range(rng.randint(0, 2))] + [most]
        lengths = [rng.choice([0, count, count + rng.randint(0, 70), 300]) for count in queries]
        q = normal(sum(queries), key_heads * group, size, dtype=dtype, seed=seed)
        caches = [cache(sum(lengths) + 1, key_heads, size, dtype, seed + i) for i in (1, 2)]
        query_starts, key_starts = (ints(0, *counts).cumsum(0).int() for counts in (queries, lengths[:-1]))
        settings = (rng.random() < 0.7, rng.choice([0, 0, 1, 9, 100]), size**-0.5, rng.choice([0.0, 2.0, 1e4]))
        case = (q, *caches, query_starts, key_starts, ints(*lengths), most)
        case, pages = paged(case) if seed % 2 else (case, None)
        assert_attends(*case, *settings, pages)


@check
def attention_with_any_indices():
    rng = random.Random(0)
    q, keys, values = normal(20, 4, 16), normal(50, 2, 16, seed=1), normal(50, 2, 16, seed=2)
    for _ in range(30):
        starts, firsts, lengths = (
            ints(*(rng.choice([INT32.min, INT32.max, *rng.choices(range(-5, end + 5), k=8)]) for _ in range(count)))
            for count, end in [(21, 20), (20, 50), (20, 50)]
        )
        assert_attends(q, keys, values, starts, firsts, lengths, rng.choice([1, 20]), rng.random() < 0.5, 7, 0.3, 0.0)


@check
def attention_with_any_pages():
    rng = random.Random(0)
    q, keys, values = normal(20, 4, 16), normal(128, 2, 16, seed=1), normal(128, 2, 16, seed=2)
    for _ in range(10):
        firsts, lengths, pages = (
            ints(*(rng.choice([INT32.min, INT32.max, *rng.choices(range(-2, end + 2), k=8)]) for _ in range(count)))
            for count, end in [(20, 192), (20, 192), (3, 2)]
        )
        assert_attends(
            q, keys, values, ints(*range(21)), firsts, lengths, rng.choice([1, 20]), True, 70, 0.3, 0.0, pages
        )


@check
def sampling_with_any_settings():
    for seed, (vocabulary, dtype) in enumerate(zip((1, 33, 1100), DTYPES, strict=True)):
        sampling_cases.check_random_rows(30, vocabulary, dtype, "cpu", seed)


@check
def attention_reads_no_slot_of_another_sequence():
    keys, values = normal(400, 1, 32, seed=1), normal(400, 1, 32, seed=2)
    for unused in (slice(0, 3), slice(40, 90), slice(390, 400)):
        keys[unused] = values[unused] = math.nan
    for most in (1, 21):
        arguments = (keys, values, ints(0, most, 2 * most), ints(3, 90), ints(37, 300), most, True, 0, 0.2, 0.0)
        assert attention.cached_attention(normal(2 * most, 3, 32), *arguments).isfinite().all()


@check
def attention_with_scores_far_apart():
    keys, values = normal(2100, 1, 16, seed=1).round(), normal(2100, 1, 16, seed=2)
    keys[:, :, 0] = -100  # far below 0, where a softmax that doesn't shift gives 0 / 0
    for most in (1, 18):
        q = (normal(most, 2, 16) * 20).round()
        q[:, :, 0] = 50
        assert_attends(q, keys, values, ints(0, most), ints(0), ints(2100), most, True, 0, 1.0, 0.0)


@check
def a_quantized_cache():
    rng = random.Random(0)
    for index, size in enumerate(kv.HEAD_SIZES):
        for bits in kv.BITS:
            dtype, group, key_heads = DTYPES[(index + bits) % 3], rng.choice([1, 3]), rng.randint(1, 2)
            kv_cases.check_append(kv_cases.append_case(9, group, key_heads, size, dtype, "cpu"), bits)
            lengths = [(1, 270), (1, 3)] if index % 2 else [(20, 70), (2, 2)]
            case = kv_cases.quantized_case(lengths, group * key_heads, key_heads, size, bits, dtype, "cpu")
            kv_cases.check_attention(case, window=rng.choice([0, 9]))


@check
def same_bits_for_any_thread_count():
    keys, values = normal(600, 3, 32, seed=1), normal(600, 3, 32, seed=2)
    head = Head(normal(5000, 256))

    def results():
        for most in (1, 20):
            yield attention.cached_attention(normal(most, 6, 32), keys, values, ints(0, most), ints(0), ints(600), most)
        yield head(normal(2, 256), top=3)

    with torch_threads(1):
        expected = list(results())
    with torch_threads(3):
        assert_same(list(results()), expected)


def assert_keeps_the_top(head, x, top):
    """Returns the share of the logits that were computed."""
    full, screened = head(x), head(x, top)
    cutoff = full.nan_to_num(-math.inf, math.inf, -math.inf).topk(top).values[:, -1:]
    dropped = (screened == -math.inf) & (full < cutoff)
    assert_same(screened, full.masked_fill(dropped, -math.inf))
    return 1 - dropped.float().mean()


@check
def heads_of_any_shape():
    for dtype in DTYPES:
        for tokens, vocabulary, features in [(1, 1, 1), (2, 200, 5), (3, 900, 97), (1, 1500, 576)]:
            weight = normal(vocabulary, features, dtype=dtype) * features**-0.5
            head, x = Head(weight), normal(tokens, features, dtype=DTYPES[tokens - 1], seed=1)
            assert_close(head(x), (x.double() @ weight.double().T).float())
            for top in (1, 2, 11) if vocabulary > 1 else ():
                assert assert_keeps_the_top(head, x, top) < 0.1


@check
def the_screen_keeps_a_winner_that_rounding_hides():
    """The winner's rounding errors all point along x and its rivals' all against it, which is the bound's own case."""
    x = normal(1, 64).sign()
    x[0, 0] = 0
    weight = torch.zeros(64, 64)
    weight[:] = -0.499 * x
    weight[:, 1:63] += x[0, 1:63]  # the codes put these 62 ahead
    weight[37] = 0.499 * x
    weight[:, 0] = 127  # so the scale is 1
    assert Head(weight)(x, top=1).argmax() == Head(weight)(x).argmax() == 37


@check
def the_screen_is_sound_at_any_magnitude():
    weight, x = normal(320, 40), normal(6, 40, seed=1)
    weight[:100] *= torch.logspace(-42, 37, 100)[:, None]
    weight[100], weight[101, 3], weight[102, 3], weight[103:110] = 0, math.nan, math.inf, weight[110]
    x[1], x[2, 0], x[3, 5], x[4, 5] = 0, 1e6, math.nan, -math.inf
    for rows in (weight, weight[:52], weight[103:], weight[110] + weight[110:] * 1e-6):
        for scale in (1e-40, 1e-20, 1e-8, 1.0, 1e8, 1e30):
            for top in (1, 3):
                assert_keeps_the_top(Head(rows), x * scale, top)


@check
def the_screens_sums_do_not_overflow():
    weight = torch.linspace(0.5, 1, 16)[:, None].expand(16, 40_000)
    assert assert_keeps_the_top(Head(weight), torch.ones(1, 40_000), 1) < 0.5
    assert assert_keeps_the_top(Head(weight * torch.linspace(-1, 1, 16).sign()[:, None]), -torch.ones(1, 40_000), 1) < 1
