"""The integer matmul on a GPU: one kernel transforms and rounds the tokens, and a second multiplies."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from awq.errors import KernelError
from awq.ops import cuda_support
from awq.ops.cuda_structs import CudaIntegerMatmul
from awq.ops.cuda_support import VECTOR_VALUES
from awq.ops.integer import INPUTS_MULTIPLE
from awq.ops.kronecker import cuda as kronecker
from awq.ops.w4a16 import cuda as w4a16
from awq.ops.w4a16.weight import PackedWeight, kernel_spec
from awq.quant.packing import CODE_BITS
from awq.quant.spec import Shape

INT4_ARCHITECTURES = range(75, 90)


def linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, factors: Tensor, columns: int, clip: float, bits: int
) -> Tensor:
    tokens, inputs = x.shape
    if inputs % INPUTS_MULTIPLE:
        raise KernelError(f"The integer matmul takes a multiple of {INPUTS_MULTIPLE} inputs, not {inputs}. Pad them.")
    if tokens <= few_tokens(x.device):
        matmul = _w4a16_kernel(x.device, x.dtype, weight.shape)
        return matmul(kronecker.rounded_values(x, factors, columns, clip, bits), weight.words, bias)
    rounded = kronecker.packed_tokens(x, factors, columns, clip, bits, takes_nibbles(x.device, bits))
    return multiply(rounded, weight, bias, x.dtype)


def multiply(
    tokens: kronecker.PackedTokens,
    weight: PackedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
    plan: int = w4a16.FASTEST,
) -> Tensor:
    outputs, inputs = weight.shape
    if padding := -outputs % VECTOR_VALUES:  # the packed weight has whole panels
        bias = None if bias is None else functional.pad(bias, (0, padding))
        padded = weight._replace(shape=Shape(outputs + padding, inputs))
        return multiply(tokens, padded, bias, dtype, plan)[:, :outputs].contiguous()
    y = tokens.codes.new_empty(len(tokens.codes), outputs, dtype=dtype)
    if missing_bytes := _call("integer_matmul", tokens, weight, bias, y, None, plan):
        _call("integer_matmul", tokens, weight, bias, y, y.new_empty(missing_bytes, dtype=torch.uint8), plan)
    return y


def plans(tokens: kronecker.PackedTokens, weight: PackedWeight) -> tuple[str, ...]:
    """Names every way that the card can multiply these. Tests and tuning pass an index into them as `plan`."""
    outputs = weight.shape.outputs + -weight.shape.outputs % VECTOR_VALUES
    return _call("integer_plans", tokens, weight, None, tokens.codes.new_empty(0, outputs, dtype=torch.float16), None)


def _call(
    name: str,
    tokens: kronecker.PackedTokens,
    weight: PackedWeight,
    bias: Tensor | None,
    y: Tensor,
    scratch: Tensor | None,
    *options: int,
) -> Any:
    codes, scales, nibbles = tokens
    return cuda_support.launcher(name, CudaIntegerMatmul, y.device, y.dtype, *options)(
        x=codes,
        weight=weight.words,
        bias=bias,
        y=y,
        tokens=len(codes),
        outputs=y.shape[1],
        inputs=weight.shape.inputs,
        bits=CODE_BITS,
        group=w4a16.TILE_INPUTS,
        bfloat16=y.dtype is torch.bfloat16,
        scratch=scratch,
        token_scales=scales,
        nibbles=nibbles,
    )


@functools.cache
def few_tokens(device: torch.device) -> int:
    """The most tokens that go through the W4A16 kernels, which spread a small matmul over the whole card."""
    return 32 if cuda_support.device_code(device) == "90a" else 64


@functools.cache
def takes_nibbles(device: torch.device, bits: int) -> bool:
    return bits == 4 and int(cuda_support.device_code(device).removesuffix("a")) in INT4_ARCHITECTURES


@functools.cache
def _w4a16_kernel(device: torch.device, dtype: torch.dtype, shape: Shape) -> Callable[..., Tensor]:
    return w4a16.kernel(device, dtype, kernel_spec(shape.inputs, CODE_BITS), shape)
