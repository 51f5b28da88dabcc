"""RMSNorm over the last axis of [tokens, features], computed in fp32."""

import torch
from torch import Tensor

from awq.errors import InputError
from awq.ops.dispatch import check_floats, check_tensor, register, run_kernel
from awq.ops.norm import reference


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The weight is fp32, here and in `add_rms_norm`."""
    return _rms_norm(x, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds `x` to `residual` in place, and returns the norm of the sum."""
    return _add_rms_norm(x, residual, weight, eps)


def sum_and_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum. As in other frameworks, nothing is changed, and the weight has x's dtype."""
    check_floats("x", x, "tokens, features")
    check_tensor("weight", weight, x.shape[1:], x.dtype, x.device)
    check_tensor("residual", residual, x.shape, x.dtype, x.device)
    if len(x) == 0:
        return _fake(x), _fake(x)
    return run_kernel(reference.sum_and_rms_norm, x.contiguous(), residual.contiguous(), weight.contiguous(), eps)


def _run(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    check_floats("x", x, "tokens, features")
    check_tensor("weight", weight, x.shape[1:], torch.float32, x.device)
    if residual is not None:
        check_tensor("residual", residual, x.shape, x.dtype, x.device)
        if not residual.is_contiguous():
            raise InputError("`residual` is changed in place, so it must be contiguous.")
    if len(x) == 0:
        return _fake(x)
    return run_kernel(reference.rms_norm, x.contiguous(), residual, weight.contiguous(), eps)


def _fake(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


_rms_norm = register(
    "rms_norm",
    "(Tensor x, Tensor weight, float eps) -> Tensor",
    lambda x, weight, eps: _run(x, None, weight, eps),
    _fake,
)
_add_rms_norm = register(
    "add_rms_norm", "(Tensor x, Tensor(a!) residual, Tensor weight, float eps) -> Tensor", _run, _fake, ["residual"]
)
