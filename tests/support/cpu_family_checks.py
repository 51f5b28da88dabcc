"""What every instruction set must get right in the parts that only some models have. See cpu_checks.py."""

import torch
from support.cpu_checks import assert_same, torch_threads
from support.expert_kinds import Mixture
from support.experts import PER_CHANNEL
from support.matmuls import normal

from awq.ops.columns import join_columns, reorder_columns


def experts_with_biases_and_other_gates():
    with torch_threads(3):
        Mixture("clamped_swiglu", True, 2, 50, 21, PER_CHANNEL).check(11, 2, torch.bfloat16)
        Mixture("relu2", True, 2, 32, 544).check(2, 2, torch.float32)


def columns_in_any_order():
    order = torch.tensor([2, -(2**31), 2**31 - 1, 1, 5], dtype=torch.int32)
    for dtype in (torch.float32, torch.float16):
        x = normal(3, 5, dtype=dtype)
        assert_same(reorder_columns(x, order), x[:, [2, 0, 4, 1, 4]])
        assert_same(join_columns(x[:, :2], [x[:, 2:]]), x)


CHECKS = [experts_with_biases_and_other_gates, columns_in_any_order]
