"""`y = x @ w.T + bias` for 4-bit weights and floating-point activations.

A weight is packed once, into an opaque int32 tensor in the layout of its device's kernels. That layout
may change between releases, so it is never stored.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from awq.errors import InputError, KernelError
from awq.formats.plain import QuantizedWeight
from awq.ops.dispatch import autocast, needs_dispatcher, needs_gradient, warn_of_slow_path, warn_once
from awq.ops.w4a16 import cpu, cuda, reference

__all__ = ["linear", "pack", "packed_size", "round_scales", "unpack"]

GROUP_MULTIPLE = 32  # the kernels change scales only at multiples of this many inputs
PACKED_ALIGNMENT = 16  # bytes

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def pack(weight: QuantizedWeight) -> Tensor:
    """The weight in the kernel layout of its device. Scales with more than 16 significant bits are refused."""
    weight.require("A kernel's layout")
    scales = weight.scales
    if scales.dtype.itemsize > 2 and (scales.dtype != torch.float32 or not torch.equal(round_scales(scales), scales)):
        raise InputError(f"The kernels take fp16 or bf16 scales, or fp32 from `round_scales`, not {scales.dtype}.")
    padding = _group_padding(weight.in_features, weight.group_size)
    if padding:
        weight = QuantizedWeight(_pad_groups(weight.q, weight.group_size, padding), weight.zeros, weight.scales)
    return _backend(weight.q.device).pack(weight)


def packed_size(device: torch.device, out_features: int, in_features: int, group_size: int) -> int:
    """The number of int32 words that `pack` gives on this device."""
    if min(out_features, in_features, group_size) < 1 or in_features % group_size:
        raise InputError(f"A weight can't be {out_features} x {in_features} in groups of {group_size}.")
    return _backend(device).packed_size(out_features, *_padded(in_features, group_size))


def round_scales(scales: Tensor) -> Tensor:
    """fp32 scales to within 2**-16 of their value: the layouts keep the zero point in the lowest byte."""
    return (scales.view(torch.int32) + 0x80 & ~0xFF).view(torch.float32)


def unpack(packed: Tensor, out_features: int, in_features: int, group_size: int) -> QuantizedWeight:
    """The exact inverse of `pack`, with the scales in fp32."""
    weight = _backend(packed.device).unpack(packed, out_features, *_padded(in_features, group_size))
    q = weight.q.unflatten(1, (-1, weight.group_size))[..., :group_size].flatten(1)
    return QuantizedWeight(q, weight.zeros, weight.scales)


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, out_features: int, in_features: int, group_size: int
) -> Tensor:
    """Maps x [..., in_features] to [..., out_features] in the same dtype, or in autocast's, accumulating in fp32."""
    x = autocast(x)
    if needs_gradient(x, bias) or needs_dispatcher(x):
        return torch.ops.awq.w4a16_linear(x, packed, bias, out_features, in_features, group_size)
    return _run(x, packed, bias, out_features, in_features, group_size)


def _run(
    x: Tensor, packed: Tensor, bias: Tensor | None, out_features: int, in_features: int, group_size: int
) -> Tensor:
    kernel, words = _select(x.device, x.dtype, out_features, in_features, group_size)
    bias = checked_bias(x, packed, bias, words, out_features, in_features, group_size)
    if 0 in x.shape:
        return x.new_empty((*x.shape[:-1], out_features))
    return kernel(x.contiguous(), packed, bias)


def checked_bias(
    x: Tensor, packed: Tensor, bias: Tensor | None, words: int, out_features: int, in_features: int, group_size: int
) -> Tensor | None:
    """Refuses a matmul's operands if they don't fit each other, and returns the bias as a kernel takes it."""
    device, shape = x.device, x.shape
    if not shape or shape[-1] != in_features:
        raise InputError(f"This layer takes {in_features} inputs, and the input has the shape {list(shape)}.")
    if packed.device != device:
        raise InputError(f"The input is on {device} and the layer on {packed.device}. Move one with `.to(...)`.")
    whole = packed.dtype is torch.int32 and packed.numel() == words and packed.is_contiguous()
    if not whole or packed.data_ptr() % PACKED_ALIGNMENT:
        raise InputError(f"The weight wasn't packed on {device} as {out_features} x {in_features}, group {group_size}.")
    if bias is None:
        return None
    if bias.shape != (out_features,) or bias.device != device:
        raise InputError(f"The bias must be [{out_features}] on {device}, not {list(bias.shape)} on {bias.device}.")
    return bias if bias.dtype is x.dtype and bias.is_contiguous() else bias.to(x.dtype).contiguous()


@functools.cache
def _select(
    device: torch.device, dtype: torch.dtype, out_features: int, in_features: int, group_size: int
) -> tuple[Kernel, int]:
    """The kernel for a kind of call and the size of its packed weight: all that needn't be decided per call."""
    if not dtype.is_floating_point:
        raise InputError(f"A quantized layer takes floating-point inputs, not {dtype}.")
    words = packed_size(device, out_features, in_features, group_size)
    backend = _backend(device)
    shape = (out_features, *_padded(in_features, group_size))
    try:
        kernel: Kernel = backend.kernel(device, dtype, *shape)
    except KernelError as error:
        reason = str(error)

        def kernel(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
            warn_of_slow_path(reason)
            return reference.linear(x, backend.unpack(packed, *shape), bias).to(dtype)

    padding = _group_padding(in_features, group_size)
    if not padding:
        return kernel, words
    warn_once(f"Groups of {group_size} are padded on each call, which is slower. Use a multiple of {GROUP_MULTIPLE}.")
    return lambda x, *rest: kernel(_pad_groups(x, group_size, padding), *rest), words


def _backend(device: torch.device) -> ModuleType:
    # The CUDA layout is written in plain PyTorch, so it also serves the devices that have no kernels.
    return cpu if device.type == "cpu" else cuda


def _group_padding(in_features: int, group_size: int) -> int:
    return 0 if group_size == in_features else -group_size % GROUP_MULTIPLE


def _padded(in_features: int, group_size: int) -> tuple[int, int]:
    """The inputs and group size that the kernels see."""
    padded_group = group_size + _group_padding(in_features, group_size)
    return in_features // group_size * padded_group, padded_group


def _pad_groups(tensor: Tensor, group_size: int, padding: int) -> Tensor:
    return functional.pad(tensor.unflatten(-1, (-1, group_size)), (0, padding)).flatten(-2)


def _fake(
    x: Tensor, packed: Tensor, bias: Tensor | None, out_features: int, in_features: int, group_size: int
) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, _, *ctx.weight_shape = inputs
    ctx.save_for_backward(packed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (packed,) = ctx.saved_tensors
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = grad @ unpack(packed, *ctx.weight_shape).dequantize(grad.dtype)
    if ctx.needs_input_grad[2]:
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0)
    return x_grad, None, bias_grad, None, None, None


_op = torch.library.custom_op(
    "awq::w4a16_linear",
    _run,
    mutates_args=(),
    schema="(Tensor x, Tensor packed, Tensor? bias, int out_features, int in_features, int group_size) -> Tensor",
)
_op.register_fake(_fake)
_op.register_autograd(_backward, setup_context=_save_for_backward)
