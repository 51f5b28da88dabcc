"""The integer matmul on a GPU: one kernel transforms and rounds the tokens, and a second multiplies."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from awq.errors import KernelError
from awq.ops import cuda_support
from awq.ops.cuda_support import VECTOR_VALUES
from awq.ops.integer import INPUTS_MULTIPLE
from awq.ops.kronecker import cuda as kronecker
from awq.ops.w4a16 import cuda as w4a16

INT4_ARCHITECTURES = range(75, 90)

_w4a16_kernel = functools.cache(w4a16.kernel)


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, factors: Tensor, outputs: int, columns: int, clip: float, bits: int
) -> Tensor:
    tokens, inputs = x.shape
    if inputs % INPUTS_MULTIPLE:
        raise KernelError(f"The integer matmul takes a multiple of {INPUTS_MULTIPLE} inputs, not {inputs}. Pad them.")
    if tokens <= few_tokens(x.device):
        matmul = _w4a16_kernel(x.device, x.dtype, outputs, inputs, inputs)
        return matmul(kronecker.rounded_values(x, factors, columns, clip, bits), packed, bias)
    rounded = kronecker.packed_tokens(x, factors, columns, clip, bits, takes_nibbles(x.device, bits))
    return multiply(rounded, packed, bias, outputs, x.dtype)


def multiply(
    tokens: kronecker.PackedTokens,
    packed: Tensor,
    bias: Tensor | None,
    outputs: int,
    dtype: torch.dtype,
    plan: int = w4a16.FASTEST,
) -> Tensor:
    if padding := -outputs % VECTOR_VALUES:  # the packed weight has whole bands
        bias = None if bias is None else functional.pad(bias, (0, padding))
        return multiply(tokens, packed, bias, outputs + padding, dtype, plan)[:, :outputs].contiguous()
    codes, grids, nibbles = tokens
    count, row_bytes = codes.shape
    y = codes.new_empty(count, outputs, dtype=dtype)
    addresses = (codes.data_ptr(), packed.data_ptr(), 0 if bias is None else bias.data_ptr(), y.data_ptr())
    sizes = (count, outputs, row_bytes * (2 if nibbles else 1))
    start = cuda_support.launcher("integer_matmul", codes.device, dtype)
    start(*addresses, *sizes, dtype is torch.bfloat16, grids.data_ptr(), nibbles, plan)
    return y


def plans(device: torch.device) -> tuple[str, ...]:
    """Names every way that the card can multiply. Tests and tuning pass an index into these as `plan`."""
    return cuda_support.extension(device, torch.float16).integer_plans(device.index)


@functools.cache
def few_tokens(device: torch.device) -> int:
    """Up to so many go through the W4A16 kernels, which spread a small matmul over the whole card."""
    return 32 if cuda_support.device_code(device) == "90a" else 64


@functools.cache
def takes_nibbles(device: torch.device, bits: int) -> bool:
    return bits == 4 and int(cuda_support.device_code(device).removesuffix("a")) in INT4_ARCHITECTURES
