"""The fast Hadamard transform, for sizes that aren't powers of two as well."""

import functools
from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.plain import FACTOR_DTYPE
from awq.ops import kronecker
from awq.ops.dispatch import declare, needs_dispatcher, needs_gradient
from awq.ops.hadamard import matrices

__all__ = ["hadamard"]

_MAX_SIZE = 1 << 17


def hadamard(x: Tensor, *, scale: float | None = None, transpose: bool = False) -> Tensor:
    """`x @ H.T * scale` over the last axis. By default `scale` keeps the norm, and then `transpose` undoes it."""
    if not isinstance(x, Tensor) or x.dim() == 0 or not x.is_floating_point() or x.shape[-1] == 0:
        found = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"`x` must be floats [..., size], not {found}.")
    run = torch.ops.awq.hadamard if needs_gradient(x, None) or needs_dispatcher(x) else _run
    return run(x, x.shape[-1] ** -0.5 if scale is None else scale, transpose)


def _run(x: Tensor, scale: float, transpose: bool) -> Tensor:
    factors, columns, gain = _factors(x.shape[-1], transpose, x.device)
    return kronecker.transform(x.reshape(-1, x.shape[-1]), factors, columns, scale / gain).view(x.shape)


@functools.cache
def _factors(size: int, transpose: bool, device: torch.device) -> tuple[Tensor, int, float]:
    """Also the right factor's size, and by how much the two differ from ±1."""
    if size > _MAX_SIZE:
        raise InputError(f"The Hadamard transform takes up to {_MAX_SIZE} values, not {size}. Split the axis.")
    if (found := matrices.hadamard_factors(size)) is None:
        larger = next(other for other in range(size, _MAX_SIZE + 1) if matrices.hadamard_factors(other))
        raise InputError(f"awq has no Hadamard matrix of size {size}. Pad the axis to {larger}.")
    left, right = (factor.T if transpose else factor for factor in found)
    gain = 2.0 ** -(len(left).bit_length() // 2)  # exact, and keeps the first product from overflowing fp16
    return kronecker.pack((left * gain).to(device, FACTOR_DTYPE), right.to(device, FACTOR_DTYPE)), len(right), gain


def _fake(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.scale, ctx.transpose = inputs


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return hadamard(grad, scale=ctx.scale, transpose=not ctx.transpose), None, None


_op = declare("hadamard", "(Tensor x, float scale, bool transpose) -> Tensor", _run, _fake)
_op.register_autograd(_backward, setup_context=_save_for_backward)
