"""Reordering and joining columns, on every device."""

import pytest
import torch
from support.matmuls import normal

from awq.errors import InputError
from awq.ops.columns import join_columns, reorder_columns


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_columns_move_exactly(device, dtype, tokens):
    x = normal(1001, tokens, dtype=dtype, device=device).T
    order = torch.randperm(1001, generator=torch.Generator().manual_seed(0)).int().to(device)
    assert torch.equal(reorder_columns(x, order), x[:, order])
    first, *others = x.split([1, 700, 300], dim=1)
    assert torch.equal(join_columns(first, others), x)


def test_the_ops_are_registered_correctly(device):
    x, order = normal(2, 3, device=device), torch.tensor([2, 0, 1], dtype=torch.int32, device=device)
    for op, arguments in ((torch.ops.awq.reorder_columns, (x, order)), (torch.ops.awq.join_columns, (x, [x + 1]))):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_bad_arguments_never_reach_a_kernel():
    x, order = torch.ones(2, 3), torch.arange(3, dtype=torch.int32)
    for wrong in (order[:2], order.long()):
        with pytest.raises(InputError, match="`order` must be"):
            reorder_columns(x, wrong)
    for wrong in (x[:1], x.half(), x[0]):
        with pytest.raises(InputError, match="`part` must be"):
            join_columns(x, [wrong])
