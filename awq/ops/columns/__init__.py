"""Moving the columns of [tokens, features] around a matmul. Unlike torch's own ops, these can be put on a tape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from awq.ops.columns import reference
from awq.ops.dispatch import check_floats, check_tensor, register, run_kernel


def reorder_columns(x: Tensor, order: Tensor) -> Tensor:
    """`x[:, order]`, where `order` is int32 [features] and names each column once."""
    return _reorder_columns(x, order)


def join_columns(first: Tensor, others: Sequence[Tensor]) -> Tensor:
    """The tensors side by side."""
    return _join_columns(first, list(others))


def _reorder(x: Tensor, order: Tensor) -> Tensor:
    check_floats("x", x, "tokens, features")
    check_tensor("order", order, x.shape[1:], torch.int32, x.device)
    if len(x) == 0:
        return x.new_empty(x.shape)
    return run_kernel(reference.reorder_columns, x.contiguous(), order.contiguous())


def _join(first: Tensor, others: list[Tensor]) -> Tensor:
    for part in (first, *others):
        check_floats("part", part, "tokens, features")
        check_tensor("part", part, (len(first), part.shape[1]), first.dtype, first.device)
    if len(first) == 0:
        return _fake_join(first, others)
    return run_kernel(reference.join_columns, *(part.contiguous() for part in (first, *others)))


def _fake_join(first: Tensor, others: list[Tensor]) -> Tensor:
    return first.new_empty(first.shape[0], sum(part.shape[1] for part in (first, *others)))


_reorder_columns = register(
    "reorder_columns", "(Tensor x, Tensor order) -> Tensor", _reorder, lambda x, order: x.new_empty(x.shape)
)
_join_columns = register("join_columns", "(Tensor first, Tensor[] others) -> Tensor", _join, _fake_join)
