"""What every instruction set must get right in the parts that only some models have. See cpu_checks.py."""

import torch
from support.cpu_checks import assert_same, torch_threads
from support.expert_kinds import Mixture
from support.experts import PER_CHANNEL
from support.matmuls import normal
from support.sink_cases import check_sinks

from awq.ops import moe
from awq.ops.columns import join_columns, reorder_columns


def experts_with_biases_and_other_gates():
    with torch_threads(3):
        Mixture("clamped_swiglu", True, 2, 50, 21, PER_CHANNEL).check(11, 2, torch.bfloat16)
        Mixture("relu2", True, 2, 32, 544).check(2, 2, torch.float32)


def sinks_and_a_routers_bias():
    for lengths in ([(1, 300), (1, 0)], [(21, 30)]):
        check_sinks(lengths, 3, 2, 32, None, torch.float32, "cpu")
    x, bias = torch.ones(1, 5, dtype=torch.float16), torch.tensor([0, 0, 1], dtype=torch.float16)
    assert moe.route(x, x.repeat(3, 1), 2, bias=bias)[0].tolist() == [[2, 0]]


def columns_in_any_order():
    order = torch.tensor([2, -(2**31), 2**31 - 1, 1, 5], dtype=torch.int32)
    for dtype in (torch.float32, torch.float16):
        x = normal(3, 5, dtype=dtype)
        assert_same(reorder_columns(x, order), x[:, [2, 0, 4, 1, 4]])
        assert_same(join_columns(x[:, :2], [x[:, 2:]]), x)


CHECKS = [experts_with_biases_and_other_gates, sinks_and_a_routers_bias, columns_in_any_order]
