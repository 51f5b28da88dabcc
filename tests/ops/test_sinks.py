"""Attention with a sink for each head, on every device."""

import pytest
import torch
from support.matmuls import normal
from support.sink_cases import check_sinks
from support.step_cases import assert_near, ints, reference_attention

from awq.ops import attention

LENGTHS = {
    "prefill": [(1, 1), (70, 70), (0, 5), (33, 300), (5, 2), (3, 0)],
    "decode": [(1, 1301), (1, 1), (1, 0)],
    "few": [(2, 90), (4, 400)],
}


def test_a_sink_is_one_more_key_whose_value_is_zero():
    q, k, v, sinks = normal(1, 4, 8), normal(5, 2, 8, seed=1), normal(5, 2, 8, seed=2), normal(4, seed=3)
    odds = (torch.einsum("hd,khd->hk", q[0], k.repeat_interleave(2, 1)) * 0.3).exp()
    weights = odds / (odds.sum(1) + sinks.exp())[:, None]
    indices = [ints(numbers, "cpu") for numbers in ([0, 1], [0], [5])]
    found = reference_attention(q, k, v, *indices, 1, True, 0, 0.3, 0.0, None, sinks)
    torch.testing.assert_close(found[0], torch.einsum("hk,khd->hd", weights, v.repeat_interleave(2, 1)))


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_kernels(lengths, bits, dtype, device):
    for window in (0, 9):  # on a GPU, several blocks divide a long text's keys, and one takes a short window's
        check_sinks(lengths, 3, 2, 64, bits, dtype, device, window)
    if device == "cuda":  # gpt-oss's own sizes, and the other kernels
        check_sinks(lengths, 8, 8, 64, bits, dtype, device, window=128)
        for head_size in (128, 256):
            check_sinks(lengths, 3, 2, head_size, bits, dtype, device)


def test_cudnn_is_not_asked_where_there_are_sinks(dtype, device, monkeypatch):
    monkeypatch.setattr(attention.cudnn, "attend", lambda q, *_: q)
    q, keys, values = (normal(9, heads, 64, dtype=dtype, device=device, seed=s) for s, heads in enumerate((2, 1, 1)))
    assert attention.attention(q, keys, values, [9]) is q
    sinks, indices = normal(2, device=device), [ints(numbers, device) for numbers in ([0, 9], [0], [9])]
    expected = reference_attention(q.float(), keys, values, *indices, 9, True, 0, 0.125, 0.0, None, sinks)
    assert_near(attention.attention(q, keys, values, [9], sinks=sinks), expected, dtype)
