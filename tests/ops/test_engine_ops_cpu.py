import math

import pytest
import torch
from support import cpu_engine_checks, cpu_family_checks
from support.cpu_checks import assert_same
from support.matmuls import normal

from awq.errors import InputError
from awq.ops import head as head_ops
from awq.ops.head import Head


@pytest.mark.parametrize("check", cpu_engine_checks.CHECKS + cpu_family_checks.CHECKS)
def test_kernel(instruction_set, check):
    check()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_an_fp32_head_is_read_in_16_bits_only_if_that_is_exact(stored, monkeypatch):
    weight = normal(2000, 8).round()
    weight[-1, -1] = 1 + torch.finfo(stored).eps
    read, logits = [], head_ops.cpu.logits
    monkeypatch.setattr(head_ops.cpu, "logits", lambda x, w, *rest: read.append(w.dtype) or logits(x, w, *rest))
    assert_same(Head(weight)(torch.eye(8)), weight.T)
    assert read == [stored]


def test_a_top_near_the_vocabulary_gives_every_logit():
    head, x = Head(normal(50, 8)), normal(2, 8)
    for top in (20, 50, 10**30):
        assert_same(head(x, top), head(x))
    assert (head(x, 1) == -math.inf).any()
    assert head(x[:0], 1).shape == (0, 50)


def test_a_head_in_another_dtype_takes_the_slow_path():
    weight, x = normal(50, 8), normal(2, 8)
    torch.testing.assert_close(Head(weight.double())(x, 1), x @ weight.T)


@pytest.mark.parametrize(
    ("x", "top", "message"),
    [(torch.ones(1, 7), 0, "takes 8 features"), (torch.ones(8), 0, "must be floats"), (torch.ones(1, 8), -1, "`top`")],
)
def test_a_head_refuses_bad_input(x, top, message):
    with pytest.raises(InputError, match=message):
        Head(normal(50, 8))(x, top)
