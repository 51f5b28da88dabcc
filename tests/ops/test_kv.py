"""The quantized cache's two ops, on every device."""

import random

import pytest
import torch
from support import kv_cases as cases
from support.matmuls import normal
from support.step_cases import assert_near, ints

from awq.errors import InputError
from awq.ops import attention, kv
from awq.ops.kv import reference

MIXED = [(1, 1), (70, 70), (0, 5), (33, 300), (5, 2), (150, 150), (3, 0)]
DECODE = [(1, 700), (1, 1), (1, 0), (1, 64), (1, 1301)]
FEW = [(2, 90), (4, 400)]
ODD_ROWS = {
    "offset": lambda rows: rows + 20,
    "equal": lambda rows: rows[..., :1].abs().expand_as(rows),  # of one sign, so that no output cancels to 0
    "zero": lambda rows: rows * 0,
}

both_widths = pytest.mark.parametrize("bits", kv.BITS)


@both_widths
def test_the_layout_is_the_documented_one(bits):
    codes = torch.randint(2**bits, (64,), generator=torch.Generator().manual_seed(0))
    packed = reference.pack(codes, bits)
    whole = int.from_bytes(bytes(packed.tolist()), "little")
    for index, code in enumerate(codes.tolist()):
        run, place = divmod(index, 128 // bits)
        field, unit = divmod(place, 8)
        assert whole >> 128 * run + 16 * unit + bits * field & 2**bits - 1 == code
    values = reference.dequantize(packed, torch.tensor([0.5, 3.0]), bits)
    assert torch.equal(values, (codes - 2 ** (bits - 1)) * 0.5 + 3)


@pytest.mark.parametrize(("size", "block"), [(32, 32), (96, 32), (192, 64), (256, 256)])
def test_the_transform_is_sylvesters(size, block):
    signs = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)])
    expected = torch.block_diag(*[signs * block**-0.5] * (size // block))
    torch.testing.assert_close(reference.hadamard(torch.eye(size)), expected)


@both_widths
@pytest.mark.parametrize("head_size", kv.HEAD_SIZES)
def test_append(head_size, bits, dtype, device):
    for tokens, group, key_heads in [(1, 4, 8), (37, 3, 1), (130, 1, 3)]:
        cases.check_append(cases.append_case(tokens, group, key_heads, head_size, dtype, device), bits)


@both_widths
@pytest.mark.parametrize(
    "change", [*ODD_ROWS.values(), lambda rows: rows * 1e-6, lambda rows: rows * 8e3], ids=[*ODD_ROWS, "tiny", "huge"]
)
def test_append_of_odd_rows(change, bits, dtype, device):
    q, k, v, slots, offsets, scales = cases.append_case(20, 2, 2, 64, dtype, device)
    cases.check_append([q, change(k), change(v), slots, offsets * 0, scales * 0 + 1], bits)


@both_widths
def test_a_nan_spoils_its_own_row_and_no_other(bits, dtype, device):
    case, cache = cases.append_case(3, 1, 1, 64, dtype, device), cases.new_cache(3, 1, 64, bits, dtype, device)
    case[1][0, 0, 5] = case[2][1, 0, 40] = torch.nan
    kv.quantize_and_cache(*case, *cache)
    for token, half in enumerate((cache[:2], cache[2:])):
        finite = reference.dequantize(*half, bits)[case[3]].isfinite().flatten(1).all(1)
        assert finite.tolist() == [row != token for row in range(3)]


@both_widths
@pytest.mark.parametrize("head_size", kv.HEAD_SIZES)
@pytest.mark.parametrize("lengths", [MIXED, DECODE, FEW], ids=["prefill", "decode", "few"])
def test_attention(lengths, head_size, bits, dtype, device):
    rng = random.Random(head_size + bits)
    settings = [(True, 0, 0), (False, 0, 0), (True, 37, 0), (False, 100, 3.0), (True, 1, 50.0)]
    for causal, window, softcap in settings if device == "cuda" else rng.sample(settings, 1):  # a CPU has one path
        group, key_heads = rng.choice([(1, 3), (4, 2), (3, 1), (7, 1), (20, 1)])
        case = cases.quantized_case(lengths, group * key_heads, key_heads, head_size, bits, dtype, device)
        first = cases.check_attention(case, causal, window, softcap)
    assert torch.equal(first, cases.check_attention(case, causal, window, softcap))


@both_widths
@pytest.mark.parametrize("change", ODD_ROWS.values(), ids=ODD_ROWS)
def test_attention_on_odd_rows(change, bits, dtype, device):
    for lengths in ([(70, 200)], DECODE):
        cases.check_attention(cases.quantized_case(lengths, 4, 1, 128, bits, dtype, device, change))


@pytest.mark.gpu
@both_widths
@pytest.mark.parametrize(
    "lengths", [[(1, 40_000)], [(1, 300)] * 40, [(2100, 2100), (600, 3000)]], ids=["one", "batch", "prefill"]
)
def test_long_attention(lengths, bits):
    cases.check_attention(cases.quantized_case(lengths, 32, 8, 128, bits, torch.float16, "cuda"))


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.02), (4, 0.2)])
def test_both_ops_together_give_nearly_the_attention_of_a_plain_cache(bits, limit, dtype, device):
    q, k, v, _, offsets, scales = cases.append_case(100, 2, 2, 96, dtype, device)
    q, k = (q / scales.repeat_interleave(2, 0)).to(dtype), (k * scales + 5 * offsets).to(dtype)
    cache, slots = cases.new_cache(100, 2, 96, bits, dtype, device), ints(range(100), device)
    rotated = kv.quantize_and_cache(q, k, v, slots, 5 * offsets, scales, *cache)
    found = kv.quantized_attention(rotated, *cache, *(ints(n, device) for n in ([0, 100], [0], [100])), 100)
    expected = attention.attention(q, k, v, [100]).float()
    assert (found - expected).norm() < limit * expected.norm()


@both_widths
def test_wild_indices_stay_inside_the_tensors(bits, dtype, device):
    q, keys, values = (normal(n, 2, 32, device=device, seed=s) for s, n in enumerate((3, 50, 50)))
    cache = [tensor for rows in (keys, values) for tensor in reference.quantize(rows, bits, dtype)]
    indices = [ints(n, device) for n in ([-7, 1, 2, 2**31 - 1], [-5, 40, 2**31 - 1], [2**31 - 1, 99, -3])]
    for max_queries in (1, 3):
        cases.check_attention((q.to(dtype), *cache, *indices, max_queries))


def test_no_tokens_or_no_slots(dtype, device):
    q, k, v, slots, *factors = cases.append_case(2, 2, 1, 32, dtype, device)
    cache = cases.new_cache(0, 1, 32, 4, dtype, device)
    assert kv.quantize_and_cache(q[:0], k[:0], v[:0], slots[:0], *factors, *cache).shape == (0, 2, 32)
    assert kv.quantize_and_cache(q, k, v, slots, *factors, *cache).isfinite().all()
    assert not kv.quantized_attention(q, *cache, *(ints(n, device) for n in ([0, 2], [0], [2])), 2).any()


@pytest.mark.gpu
@both_widths
def test_one_graph_serves_every_length(bits):
    case = cases.quantized_case([(1, 3000), (1, 3000)], 8, 2, 128, bits, torch.float16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kv.quantized_attention(*case)
    for lengths in ([1, 3000], [65, 0], [2999, 1024]):
        case[7].copy_(torch.tensor(lengths))
        graph.replay()
        expected = cases.reference_attention(case[0].float(), *case[1:], True, 0, 128**-0.5, 0)
        assert_near(out, expected, torch.float16)


def test_the_ops_are_registered_correctly(device):
    q, *cache, query_starts, key_starts, key_lengths, _ = cases.quantized_case(FEW, 2, 1, 32, 4, torch.float16, device)
    cache = [tensor.nan_to_num() for tensor in cache]
    calls = {
        "quantize_and_cache": (*cases.append_case(3, 2, 1, 32, q.dtype, device), *cache),
        "quantized_attention": (q, *cache, query_starts, key_starts, key_lengths, 4, True, 0, 1.0, 0.0, None, None),
    }
    for name, arguments in calls.items():
        results = torch.library.opcheck(getattr(torch.ops.awq, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda q: q[..., :48], "in steps of 32, not 48"),
        (0, lambda q: q[:, :3], "don't divide"),
        (1, lambda k: k.half(), "`k` must be"),
        (2, lambda v: v[:1], "`v` must be"),
        (3, lambda slots: slots.long(), "`slots` must be"),
        (5, lambda scales: scales[0], "`key_scales` must be"),
        (6, lambda codes: codes[..., :16], r"\[slots, key heads, 64\] or \[slots, key heads, 32\]"),
        (7, lambda grids: grids.half(), "`key_grids` must be torch.bfloat16"),
        (8, lambda codes: codes.repeat(1, 1, 2), "`value_codes` must be"),
        (9, lambda grids: grids.mT, "must be contiguous"),
    ],
)
def test_bad_arguments_never_reach_a_kernel(index, spoil, message):
    arguments = cases.append_case(3, 2, 2, 64, torch.float32, "cpu") + cases.new_cache(
        3, 2, 64, 4, torch.float32, "cpu"
    )
    arguments[index] = spoil(arguments[index])
    with pytest.raises(InputError, match=message):
        kv.quantize_and_cache(*arguments)
    if index not in range(1, 6):
        with pytest.raises(InputError, match=message):
            kv.quantized_attention(arguments[0], *arguments[6:], *(ints(n, "cpu") for n in ([0, 3], [0], [3])), 3)
