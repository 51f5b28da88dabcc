"""`y = x @ w.T + bias` for 4-bit weights and tokens that are transformed and rounded to 8 or 4 bits on the way.

`weight` is `w4a16.pack` of a weight with one group a row, and `factors` is `kronecker.pack` of its transform's.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError
from awq.formats.plain import apply_factors
from awq.ops import kronecker, w4a16
from awq.ops.dispatch import autocast, declare, needs_dispatcher, needs_gradient, run_kernel
from awq.ops.integer import reference
from awq.ops.kronecker import layout
from awq.ops.w4a16.weight import PackedWeight, kernel_spec, schema, unflatten
from awq.quant.packing import CODE_BITS
from awq.quant.spec import Shape

__all__ = ["has_kernel", "linear"]

INPUTS_MULTIPLE = 32
MAX_INPUTS = 1 << 16  # so that every sum fits int32


def has_kernel(rows: int, columns: int) -> bool:
    """Whether there is a kernel for a transform of this shape. The op takes others too, on its slow path."""
    return layout.has_kernel(rows, columns) and rows * columns % INPUTS_MULTIPLE == 0


def linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, factors: Tensor, columns: int, clip: float, bits: int
) -> Tensor:
    """Maps x [..., inputs] to [..., outputs] in the same dtype, or in autocast's.

    Its gradient passes straight through the rounding.
    """
    x = autocast(x)
    if needs_gradient(x, bias) or needs_dispatcher(x):
        return torch.ops.awq.integer_linear(x, bias, factors, columns, clip, bits, *weight.flatten())
    return _run(x, weight, bias, factors, columns, clip, bits)


def _run(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, factors: Tensor, columns: int, clip: float, bits: int
) -> Tensor:
    device, shape = x.device, weight.shape
    size, factor_words = _sizes(device, x.dtype, shape, weight.spec.group_size, weight.spec.bits, columns, clip, bits)
    bias = w4a16.checked_bias(x, device, weight, bias, size)
    kronecker.check_factors(factors, factor_words, device)
    if not x.numel():
        return x.new_empty((*x.shape[:-1], shape.outputs))
    is_matrix = x.dim() == 2  # two views would add a fifth to the cost of a call
    tokens = x if is_matrix else x.reshape(-1, shape.inputs)
    y = run_kernel(reference.linear, tokens.contiguous(), weight, bias, factors, columns, clip, bits)
    return y if is_matrix else y.view(*x.shape[:-1], shape.outputs)


@functools.lru_cache(maxsize=1024)
def _sizes(
    device: torch.device,
    dtype: torch.dtype,
    shape: Shape,
    group_size: int,
    weight_bits: int,
    columns: int,
    clip: float,
    bits: int,
) -> tuple[int, int]:
    """The words of the packed weight and of the factors. It checks all that needn't be checked per call."""
    if shape.inputs > MAX_INPUTS:
        raise InputError(f"An integer matmul takes up to {MAX_INPUTS} inputs, not {shape.inputs}. Use W4A16.")
    if group_size != shape.inputs:
        raise InputError(f"An integer matmul takes one group a row, not groups of {group_size}. Use W4A16.")
    if weight_bits != CODE_BITS:
        raise InputError(f"An integer matmul takes {CODE_BITS}-bit weights, not {weight_bits} bits. Use W4A16.")
    if not dtype.is_floating_point:
        raise InputError(f"The inputs of a quantized layer must be floats, not {dtype}.")
    kronecker.check_rounding(clip, bits)
    return w4a16.packed_size(device, kernel_spec(group_size, CODE_BITS), shape), kronecker.packed_size(
        shape.inputs, columns
    )


def _run_flattened(
    x: Tensor, bias: Tensor | None, factors: Tensor, columns: int, clip: float, bits: int, *weight: Any
) -> Tensor:
    return _run(x, unflatten(*weight), bias, factors, columns, clip, bits)


def _fake(
    x: Tensor,
    bias: Tensor | None,
    factors: Tensor,
    columns: int,
    clip: float,
    bits: int,
    words: Tensor,
    outputs: int,
    *_: int,
) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, factors, ctx.columns, _, _, words, *ctx.sizes = inputs
    ctx.save_for_backward(words, factors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    words, factors = ctx.saved_tensors
    weight = unflatten(words, *ctx.sizes)
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        left, right = kronecker.unpack(factors, weight.shape.inputs // ctx.columns, ctx.columns)
        x_grad = apply_factors(grad @ w4a16.unpack(weight).dequantize(grad.dtype), left.T, right.T)
    if ctx.needs_input_grad[1]:
        bias_grad = grad.reshape(-1, weight.shape.outputs).sum(0)
    return x_grad, bias_grad, *[None] * (len(ctx.needs_input_grad) - 2)


_op = declare(
    "integer_linear",
    f"(Tensor x, Tensor? bias, Tensor factors, int columns, float clip, int bits, {schema('weight')}) -> Tensor",
    _run_flattened,
    _fake,
)
_op.register_autograd(_backward, setup_context=_save_for_backward)
