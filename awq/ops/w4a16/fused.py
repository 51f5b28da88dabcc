"""The matmul of a few tokens on Hopper, with a gated activation or an RMSNorm fused in. See awq_cuda/gemm/fused.h."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from awq.errors import InputError, KernelError
from awq.ops import cuda_support
from awq.ops.activation.reference import KINDS
from awq.ops.cuda_structs import CudaFusedMatmul
from awq.ops.dispatch import check_floats, check_tensor
from awq.ops.w4a16 import checked_bias, cuda, group_padding
from awq.ops.w4a16.weight import PackedWeight

MAX_TOKENS = 16
MULTIPLE = 2 * cuda.PANEL_ROWS  # of the inputs and the outputs


class DeferredNorm(NamedTuple):
    """Tokens that stand for `values * rsqrt(squares.sum(1))`. The next matmul applies that factor to its sums."""

    values: Tensor  # [tokens, features]
    squares: Tensor  # fp32 [tokens, features / 16]


def takes(weight: PackedWeight, tokens: int, dtype: torch.dtype) -> bool:
    is_even = not any(count % MULTIPLE for count in weight.shape) and not group_padding(weight.spec, weight.shape)
    return 0 < tokens <= MAX_TOKENS and dtype in cuda_support.DTYPES and is_even and _is_hopper(weight.words.device)


def linear(x: Tensor | DeferredNorm, weight: PackedWeight, bias: Tensor | None, gate: str | None = None) -> Tensor:
    """With `gate`, the name of an activation, the result is that of the first half of the outputs times the second."""
    return _launch(x, weight, bias, gate=gate)


def linear_add_norm(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, residual: Tensor, norm: Tensor, eps: float
) -> DeferredNorm:
    """Adds the matmul's result to `residual` in place, and returns the RMSNorm of the sum, with the weight `norm`."""
    outputs = weight.shape.outputs
    check_tensor("residual", residual, (len(x), outputs), x.dtype, x.device)
    check_tensor("norm", norm, (outputs,), torch.float32, x.device)
    if not (residual.is_contiguous() and cuda_support.is_aligned(residual)):
        raise InputError("`residual` is changed in place, so it must be contiguous and aligned.")
    squares = norm.new_empty(len(x), outputs // cuda.SUBPANEL_ROWS)
    if not (norm.is_contiguous() and cuda_support.is_aligned(norm)):
        raise InputError("`norm` is read before the previous kernel ends, so it must be contiguous and aligned.")
    return DeferredNorm(_launch(x, weight, bias, None, residual, norm, squares, eps), squares)


def _launch(
    x: Tensor | DeferredNorm,
    weight: PackedWeight,
    bias: Tensor | None,
    gate: str | None,
    residual: Tensor | None = None,
    norm: Tensor | None = None,
    y_squares: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    (values, x_squares), (outputs, inputs) = (x, None) if isinstance(x, Tensor) else x, weight.shape
    check_floats("x", values, "tokens, features")
    tokens, device, dtype = len(values), values.device, values.dtype
    if not takes(weight, tokens, dtype):
        raise KernelError(f"No fused matmul takes {tokens} x {inputs} x {outputs} on {device}. Ask `takes` first.")
    bias = checked_bias(values, device, weight, bias, cuda.packed_size(weight.spec, weight.shape))
    if x_squares is not None:
        check_tensor("squares", x_squares, (tokens, inputs // cuda.SUBPANEL_ROWS), torch.float32, device)
    y = values.new_empty(tokens, outputs // 2 if gate else outputs)
    cuda_support.launcher("fused_w4a16", CudaFusedMatmul, device, dtype)(
        x=cuda_support.aligned(values.contiguous()),
        weight=weight.words,
        bias=bias,
        y=y,
        tokens=tokens,
        outputs=outputs,
        inputs=inputs,
        bits=weight.spec.bits,
        group=cuda.tile_group(weight.spec, weight.shape),
        bfloat16=dtype is torch.bfloat16,
        scratch=None,
        x_squares=x_squares,
        residual=residual,
        norm=norm,
        y_squares=y_squares,
        eps=eps,
        activation=KINDS.index(gate) if gate else 0,
        gated=gate is not None,
    )
    return y


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    try:
        return cuda_support.device_code(device) == "90a"
    except KernelError:
        return False
