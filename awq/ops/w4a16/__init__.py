"""`y = x @ w.T + bias` for weights of 2 to 8 bits, packed once for their device, and floating-point activations."""

import functools
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from awq.errors import InputError, KernelError
from awq.formats.plain import QuantizedWeight
from awq.ops.cpu_support import on_huge_pages
from awq.ops.dispatch import autocast, declare, needs_dispatcher, needs_gradient, warn_of_slow_path, warn_once
from awq.ops.w4a16 import cpu, cuda, reference
from awq.ops.w4a16.weight import PackedWeight, kernel_spec, schema, unflatten
from awq.quant.choices import BITS
from awq.quant.spec import Shape, WeightSpec
from awq.support.messages import alternatives

__all__ = ["PackedWeight", "linear", "pack", "packed_size", "repack", "require_kernel", "round_scales", "unpack"]

GROUP_MULTIPLE = 32  # the kernels change scales only at multiples of this many inputs
PACKED_ALIGNMENT = 16  # bytes

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of x, the packed words and the bias


def pack(weight: QuantizedWeight) -> PackedWeight:
    """The weight in the kernel layout of its device. Scales with more than 16 significant bits are refused."""
    weight.require_plain("A kernel's layout")
    if weight.bits not in BITS:
        raise InputError(f"The kernels take weights of {alternatives(BITS)} bits, not {weight.bits}.")
    spec, shape, scales = weight.spec, weight.shape, weight.scales
    if scales.dtype.itemsize > 2 and (scales.dtype != torch.float32 or not torch.equal(round_scales(scales), scales)):
        raise InputError(f"The kernels take fp16 or bf16 scales, or fp32 from `round_scales`, not {scales.dtype}.")
    if padding := group_padding(spec, shape):
        weight = replace(weight, q=_pad_groups(weight.q, spec.group_size, padding))
    return PackedWeight(_backend(weight.q.device).pack(weight), spec, shape)


def packed_size(device: torch.device, spec: WeightSpec, shape: Shape) -> int:
    """The number of int32 words that `pack` gives on this device."""
    if min(*shape, spec.group_size) < 1 or not spec.divides(shape):
        raise InputError(f"A weight can't be {shape.outputs} x {shape.inputs} in groups of {spec.group_size}.")
    return _backend(device).packed_size(*_padded(spec, shape))


def require_kernel(device: torch.device, dtype: torch.dtype, spec: WeightSpec, shape: Shape) -> None:
    """Raises KernelError where `linear` would take a slower path."""
    if group_padding(spec, shape):
        raise KernelError(f"The kernels take groups that are multiples of {GROUP_MULTIPLE}, not {spec.group_size}.")
    _backend(device).kernel(device, dtype, spec, shape)


def round_scales(scales: Tensor) -> Tensor:
    """fp32 scales to within 2**-16 of their value: the layouts keep the zero point in the lowest byte."""
    return (scales.view(torch.int32) + 0x80 & ~0xFF).view(torch.float32)


def unpack(weight: PackedWeight) -> QuantizedWeight:
    """The exact inverse of `pack`."""
    words, spec, shape = weight
    padded = _backend(words.device).unpack(PackedWeight(words, *_padded(spec, shape)))
    q = padded.q.unflatten(1, (-1, padded.group_size))[..., : spec.group_size].flatten(1)
    return replace(padded, q=q, scales=padded.scales.to(spec.scale_dtype), symmetric=spec.symmetric)


def repack(weight: PackedWeight, source: torch.device, target: torch.device) -> PackedWeight:
    """The weight on `target` and in its layout, from words that lie anywhere and have the layout of `source`.

    Stacked weights are converted one at a time.
    """

    def converted(words: Tensor) -> Tensor:
        return pack(unpack(weight._replace(words=words.to(source))).to(target)).words

    if weight.words.dim() == 1:
        return weight._replace(words=converted(weight.words))
    size = len(weight.words), packed_size(target, weight.spec, weight.shape)
    stacked = on_huge_pages(torch.empty(size, dtype=torch.int32, device=target))
    for index, words in enumerate(weight.words):
        stacked[index] = converted(words)
    return weight._replace(words=cuda.settle(stacked))


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None, rounds_inputs: bool = False) -> Tensor:
    """Maps x [..., inputs] to [..., outputs] in the same dtype, or in autocast's, accumulating in fp32.

    With `rounds_inputs`, a CPU may round x to 16-bit fixed point, which is faster and moves it less than fp16 may.
    """
    x = autocast(x)
    if needs_gradient(x, bias) or needs_dispatcher(x):
        return torch.ops.awq.w4a16_linear(x, bias, *weight.flatten())
    return _run(x, weight, bias, rounds_inputs)


def _run(x: Tensor, weight: PackedWeight, bias: Tensor | None, rounds_inputs: bool = False) -> Tensor:
    device = x.device
    kernel, size = _select(device, x.dtype, weight.shape, weight.spec.group_size, weight.spec.bits, rounds_inputs)
    return kernel(x.contiguous(), weight.words, checked_bias(x, device, weight, bias, size))


def checked_bias(
    x: Tensor, device: torch.device, weight: PackedWeight, bias: Tensor | None, size: int
) -> Tensor | None:
    """Refuses a matmul's operands if they don't fit each other, and returns the bias as a kernel takes it.

    `device` is x's, and `size` the weight's `packed_size` there.
    """
    outputs, inputs, shape = weight.shape.outputs, weight.shape.inputs, x.shape
    if not shape or shape[-1] != inputs:
        raise InputError(f"This layer takes {inputs} inputs, and the input has the shape {list(shape)}.")
    check_words(weight, device, size)
    if bias is None:
        return None
    if bias.shape != (outputs,) or bias.device != device:
        raise InputError(f"The bias must be [{outputs}] on {device}, not {list(bias.shape)} on {bias.device}.")
    return bias if bias.dtype is x.dtype and bias.is_contiguous() else bias.to(x.dtype).contiguous()


def check_words(weight: PackedWeight, device: torch.device, size: int) -> None:
    """Refuses a weight that a kernel on `device` would misread. `size` is its `packed_size` there."""
    words, spec, shape = weight
    if words.device != device:
        raise InputError(f"The input is on {device} and the layer on {words.device}. Move one with `.to(...)`.")
    whole = words.dtype is torch.int32 and words.numel() == size and words.is_contiguous()
    if not whole or words.data_ptr() % PACKED_ALIGNMENT:
        form = f"{shape.outputs} x {shape.inputs}, group {spec.group_size}, with {spec.bits} bits"
        raise InputError(f"The weight wasn't packed on {device} as {form}.")


def group_padding(spec: WeightSpec, shape: Shape) -> int:
    """The inputs that packing adds to each group."""
    return 0 if spec.group_size == shape.inputs else -spec.group_size % GROUP_MULTIPLE


@functools.cache
def _select(
    device: torch.device, dtype: torch.dtype, shape: Shape, group_size: int, bits: int, rounds_inputs: bool
) -> tuple[Kernel, int]:
    """The kernel for a kind of call and the size of its packed weight: all that needn't be decided per call.

    The key holds the spec's fields rather than the spec, whose hash would be computed in Python on each call.
    """
    if not dtype.is_floating_point:
        raise InputError(f"A quantized layer takes floating-point inputs, not {dtype}.")
    spec, backend = kernel_spec(group_size, bits), _backend(device)
    size, padded = packed_size(device, spec, shape), _padded(spec, shape)
    options = {"rounds_inputs": True} if rounds_inputs and backend is cpu else {}
    try:
        kernel: Kernel = backend.kernel(device, dtype, *padded, **options)
    except KernelError as error:
        reason = str(error)

        def kernel(x: Tensor, words: Tensor, bias: Tensor | None) -> Tensor:
            warn_of_slow_path(reason)
            return reference.linear(x, backend.unpack(PackedWeight(words, *padded)), bias).to(dtype)

    padding = group_padding(spec, shape)
    if not padding:
        return kernel, size
    warn_once(f"Groups of {group_size} are padded on each call, which is slower. Use a multiple of {GROUP_MULTIPLE}.")
    return lambda x, *rest: kernel(_pad_groups(x, group_size, padding), *rest), size


def _backend(device: torch.device) -> ModuleType:
    # The CUDA layout is written in plain PyTorch, so it also serves the devices that have no kernels.
    return cpu if device.type == "cpu" else cuda


def _padded(spec: WeightSpec, shape: Shape) -> tuple[WeightSpec, Shape]:
    """The spec and shape that the kernels see."""
    group_size = spec.group_size + group_padding(spec, shape)
    return kernel_spec(group_size, spec.bits), Shape(shape.outputs, spec.groups(shape.inputs) * group_size)


def _pad_groups(tensor: Tensor, group_size: int, padding: int) -> Tensor:
    return functional.pad(tensor.unflatten(-1, (-1, group_size)), (0, padding)).flatten(-2)


def _run_flattened(x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return _run(x, unflatten(*weight), bias)


def _fake(x: Tensor, bias: Tensor | None, words: Tensor, outputs: int, *_: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, words, *ctx.sizes = inputs
    ctx.save_for_backward(words)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = grad @ unpack(unflatten(*ctx.saved_tensors, *ctx.sizes)).dequantize(grad.dtype)
    if ctx.needs_input_grad[1]:
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0)
    return x_grad, bias_grad, *[None] * (len(ctx.needs_input_grad) - 2)


_op = declare("w4a16_linear", f"(Tensor x, Tensor? bias, {schema('weight')}) -> Tensor", _run_flattened, _fake)
_op.register_autograd(_backward, setup_context=_save_for_backward)
