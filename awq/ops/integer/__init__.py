"""`y = x @ w.T + bias` for 4-bit weights and tokens that are transformed and rounded to 8 or 4 bits on the way.

`packed` is `w4a16.pack` of a weight with one group a row, and `factors` is `kronecker.pack` of its transform's.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.plain import apply_factors
from awq.ops import kronecker, w4a16
from awq.ops.dispatch import autocast, needs_dispatcher, needs_gradient, run_kernel
from awq.ops.integer import reference
from awq.ops.kronecker import layout

__all__ = ["has_kernel", "linear"]

INPUTS_MULTIPLE = 32
MAX_INPUTS = 1 << 16  # so that every sum fits int32


def has_kernel(rows: int, columns: int) -> bool:
    """For a transform of this shape. The op takes others too, on its slow path."""
    return layout.has_kernel(rows, columns) and rows * columns % INPUTS_MULTIPLE == 0


def linear(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    factors: Tensor,
    out_features: int,
    in_features: int,
    columns: int,
    clip: float,
    bits: int,
) -> Tensor:
    """Maps x [..., in_features] to [..., out_features] in the same dtype, or in autocast's.

    Its gradient passes straight through the rounding.
    """
    x = autocast(x)
    run = torch.ops.awq.integer_linear if needs_gradient(x, bias) or needs_dispatcher(x) else _run
    return run(x, packed, bias, factors, out_features, in_features, columns, clip, bits)


def _run(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    factors: Tensor,
    out_features: int,
    in_features: int,
    columns: int,
    clip: float,
    bits: int,
) -> Tensor:
    words, factor_words = _sizes(x.device, x.dtype, out_features, in_features, columns, clip, bits)
    bias = w4a16.checked_bias(x, packed, bias, words, out_features, in_features, in_features)
    kronecker.check_factors(factors, factor_words, x.device)
    if 0 in x.shape:
        return _fake(x, packed, bias, factors, out_features)
    is_matrix = x.dim() == 2  # two views would add a fifth to the cost of a call
    tokens = x if is_matrix else x.reshape(-1, in_features)
    y = run_kernel(reference.linear, tokens.contiguous(), packed, bias, factors, out_features, columns, clip, bits)
    return y if is_matrix else y.view(*x.shape[:-1], out_features)


@functools.lru_cache(maxsize=1024)
def _sizes(
    device: torch.device, dtype: torch.dtype, out_features: int, in_features: int, columns: int, clip: float, bits: int
) -> tuple[int, int]:
    """The words of the packed weight and of the factors. It checks all that needn't be checked per call."""
    if in_features > MAX_INPUTS:
        raise InputError(f"An integer matmul takes up to {MAX_INPUTS} inputs, not {in_features}. Use W4A16.")
    if not dtype.is_floating_point:
        raise InputError(f"The inputs of a quantized layer must be floats, not {dtype}.")
    kronecker.check_rounding(clip, bits)
    words = w4a16.packed_size(device, out_features, in_features, in_features)
    return words, kronecker.packed_size(in_features, columns)


def _fake(x: Tensor, packed: Tensor, bias: Tensor | None, factors: Tensor, out_features: int, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, _, factors, *ctx.sizes, _, _ = inputs
    ctx.save_for_backward(packed, factors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (packed, factors), (outputs, inputs, columns) = ctx.saved_tensors, ctx.sizes
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        left, right = kronecker.unpack(factors, inputs // columns, columns)
        weight = w4a16.unpack(packed, outputs, inputs, inputs).dequantize(grad.dtype)
        x_grad = apply_factors(grad @ weight, left.T, right.T)
    if ctx.needs_input_grad[2]:
        bias_grad = grad.reshape(-1, outputs).sum(0)
    return x_grad, None, bias_grad, *[None] * 6


_op = torch.library.custom_op(
    "awq::integer_linear",
    _run,
    mutates_args=(),
    schema="(Tensor x, Tensor packed, Tensor? bias, Tensor factors, int out_features, int in_features, int columns, "
    "float clip, int bits) -> Tensor",
)
_op.register_fake(_fake)
_op.register_autograd(_backward, setup_context=_save_for_backward)
