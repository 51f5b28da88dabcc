"""A mixture of experts: each token goes through the few MLPs that its router picks, and no others are read."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from awq.errors import InputError, KernelError
from awq.ops import w4a16
from awq.ops.activation.reference import KINDS
from awq.ops.cuda_support import VECTOR_VALUES
from awq.ops.dispatch import (
    check_floats,
    check_tensor,
    declare,
    needs_dispatcher,
    needs_gradient,
    register,
    run_kernel,
    warn_of_slow_path,
)
from awq.ops.moe import reference
from awq.ops.moe.activation import ACTIVATIONS, UNGATED
from awq.ops.moe.dense import dense_experts
from awq.ops.moe.gradient import gradients
from awq.ops.moe.stack import Stack, pack, unpack, unpack_biases
from awq.ops.w4a16.weight import PackedWeight, kernel_spec, schema, unflatten
from awq.quant.spec import Shape

__all__ = ["Stack", "experts", "pack", "require_kernel", "route", "unpack", "unpack_biases"]

CUDA_EXPERTS, CUDA_SIZE = 1024, 2**17  # the most that the CUDA kernels take
_MISPACKED = "The experts weren't packed on {} with the sizes that they claim. Use `pack`."


def route(
    x: Tensor, router: Tensor, top_k: int, normalize: bool = True, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` likeliest experts, int32 [tokens, k], and their probabilities, fp32 [tokens, k].

    The logits are `x @ router.T + bias`, rounded to the dtype of all. Of two equal ones, the lower index comes first.
    With `normalize`, a token's k probabilities are scaled to sum to 1.
    """
    indices, weights = _route(x, router, top_k, normalize, bias)
    return indices, weights


def experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    stack: Stack | Sequence[Tensor],
    activation: str = "silu",
    rounds_inputs: bool = False,
) -> Tensor:
    """Each token's sum over its experts of `weight * down(activation(gate(x)) * up(x))`.

    x          [tokens, H]
    indices    int32 or int64 [tokens, k]; one that names no expert adds nothing
    weights    floats [tokens, k]
    stack      quantized weights from `pack`; or two tensors in the dtype of x: [experts, 2 * I, H] with the gate's rows
               first, and [experts, H, I]
    activation "silu" or "gelu_tanh". Quantized experts may also have "clamped_swiglu", and those without a gate have
               "relu2": see `activation.activate`

    With quantized weights it has a gradient for `x` and `weights`, and takes `rounds_inputs` as `w4a16.linear` does.
    """
    if not isinstance(stack, Stack):
        if not isinstance(stack, tuple | list) or len(stack) != 2 or not all(isinstance(t, Tensor) for t in stack):
            raise InputError("`stack` is what `pack` returns, or a pair of tensors: gate and up together, and down.")
        return _dense(x, indices, weights, *stack, activation)
    biases = stack.gate_up_bias, stack.down_bias
    if torch.is_grad_enabled() and any(bias is not None and bias.requires_grad for bias in biases):
        raise InputError("Quantized experts have no gradient for their biases. Detach them.")
    if needs_gradient(x, weights) or needs_dispatcher(x):
        flattened = *stack.gate_up.flatten(), *stack.down.flatten(), *biases
        return torch.ops.awq.quantized_experts(x, indices, weights, activation, *flattened)
    return _run_quantized(x, indices, weights, stack, activation, rounds_inputs)


def require_kernel(device: torch.device, count: int, *sizes: int) -> None:
    """Raises KernelError where so many quantized experts with these sizes would take the slow path."""
    fits = count <= CUDA_EXPERTS and all(size <= CUDA_SIZE and size % VECTOR_VALUES == 0 for size in sizes)
    if device.type != "cpu" and not fits:
        raise KernelError(f"The kernels take {CUDA_EXPERTS} experts, with sizes up to {CUDA_SIZE} in steps of 8.")


def _run_route(x: Tensor, router: Tensor, top_k: int, normalize: bool, bias: Tensor | None) -> Any:
    check_floats("x", x, "tokens, features")
    check_floats("router", router, "experts, features")
    check_tensor("router", router, (len(router), x.shape[1]), x.dtype, x.device)
    if bias is not None:
        check_tensor("bias", bias, router.shape[:1], x.dtype, x.device)
        bias = bias.contiguous()
    if not 1 <= top_k <= len(router):
        raise InputError(f"`top_k` is from 1 to the number of experts, {len(router)}, not {top_k}.")
    if len(x) == 0:
        return _fake_route(x, router, top_k)
    function: Any = reference.route  # the one op with two results
    return run_kernel(function, x.contiguous(), router.contiguous(), top_k, normalize, bias)


def _run_quantized(
    x: Tensor, indices: Tensor, weights: Tensor, stack: Stack, activation: str, rounds_inputs: bool = False
) -> Tensor:
    gate_up, down = stack.gate_up, stack.down
    if x.shape[-1:] != (gate_up.shape.inputs,):
        raise InputError(f"These experts take {gate_up.shape.inputs} inputs, and `x` has the shape {list(x.shape)}.")
    _check_tokens(x, indices, weights, activation, ACTIVATIONS)
    device, count = x.device, gate_up.words.shape[:1]
    if (found := gate_up.words.device) != device:
        raise InputError(f"The input is on {device} and the experts on {found}. Move one with `.to(...)`.")
    *sizes, is_padded = _layout(device, gate_up.flatten()[1:], down.flatten()[1:])
    for words, size in zip((gate_up.words, down.words), sizes, strict=True):
        whole = words.dtype is torch.int32 and words.shape == (*count, size) and words.is_contiguous()
        if not whole or count in ((), (0,)) or words.device != device or words.data_ptr() % w4a16.PACKED_ALIGNMENT:
            raise InputError(_MISPACKED.format(device))
    if stack.is_gated == (activation == UNGATED):
        raise InputError(f"Experts {'with' if stack.is_gated else 'without'} a gate can't have {activation!r}.")
    biases = _checked_bias(x, gate_up, stack.gate_up_bias), _checked_bias(x, down, stack.down_bias)
    if 0 in indices.shape:
        return x.new_zeros(x.shape)
    arguments = (x.contiguous(), *_narrowed(indices, weights, count[0]), Stack(gate_up, down, *biases), activation)
    if is_padded:
        warn_of_slow_path(f"The experts' kernels take groups that are multiples of {w4a16.GROUP_MULTIPLE}. Use one.")
        return reference.quantized_experts(*arguments)
    return run_kernel(reference.quantized_experts, *arguments, rounds_inputs)


def _run_dense(x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str) -> Tensor:
    _check_tokens(x, indices, weights, activation, KINDS)
    check_floats("down", down, "experts, hidden, intermediate")
    count, _, intermediate = down.shape
    check_tensor("down", down, (count or 1, x.shape[1], intermediate), x.dtype, x.device)
    check_tensor("gate_up", gate_up, (count, 2 * intermediate, x.shape[1]), x.dtype, x.device)
    if 0 in indices.shape:
        return x.new_zeros(x.shape)
    return dense_experts(x.contiguous(), *_narrowed(indices, weights, count), gate_up, down, activation)


def _check_tokens(x: Tensor, indices: Tensor, weights: Tensor, activation: str, kinds: Sequence[str]) -> None:
    check_floats("x", x, "tokens, features")
    if indices.dim() != 2 or indices.dtype not in (torch.int32, torch.int64):
        raise InputError(f"`indices` must be int32 or int64 [tokens, k], not {indices.dtype} {list(indices.shape)}.")
    shape = (x.shape[0], indices.shape[1])
    check_tensor("indices", indices, shape, indices.dtype, x.device)
    check_tensor("weights", weights, shape, weights.dtype if weights.is_floating_point() else torch.float32, x.device)
    if activation not in kinds:
        raise InputError(f"The activation of these experts is one of {kinds}, not {activation!r}.")


def _checked_bias(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor | None:
    """The bias as a kernel takes it."""
    if bias is None:
        return None
    check_tensor("bias", bias, (len(weight.words), weight.shape.outputs), bias.dtype, x.device)
    return bias.to(x.dtype).contiguous()


def _narrowed(indices: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if indices.dtype is torch.int64:
        indices = indices.clamp(-1, count).int()  # a plain cast would wrap a huge index around to some expert
    return indices.contiguous(), weights.float().contiguous()


@functools.cache
def _layout(device: torch.device, *sizes: tuple[int, int, int, int]) -> tuple[int, int, bool]:
    """The words of an expert's two weights, and whether packing has padded the groups of either."""
    forms = [(kernel_spec(group_size, bits), Shape(outputs, inputs)) for outputs, inputs, group_size, bits in sizes]
    (_, gate_up), (_, down) = forms
    if gate_up.outputs not in (down.inputs, 2 * down.inputs) or gate_up.inputs != down.outputs:
        raise InputError(_MISPACKED.format(device))
    first, second = (w4a16.packed_size(device, *form) for form in forms)
    return first, second, any(w4a16.group_padding(*form) for form in forms)


def _stack_of(flattened: Sequence[Any]) -> Stack:
    *weights, gate_up_bias, down_bias = flattened
    half = len(weights) // 2
    return Stack(unflatten(*weights[:half]), unflatten(*weights[half:]), gate_up_bias, down_bias)


def _run_flattened(x: Tensor, indices: Tensor, weights: Tensor, activation: str, *stack: Any) -> Tensor:
    return _run_quantized(x, indices, weights, _stack_of(stack), activation)


def _run_backward(
    grad: Tensor, x: Tensor, indices: Tensor, weights: Tensor, activation: str, *stack: Any
) -> tuple[Tensor, Tensor]:
    return gradients(grad, x, indices, weights, _stack_of(stack), activation)


def _fake(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _fake_route(x: Tensor, router: Tensor, top_k: int, *_: object) -> Any:
    return tuple(x.new_empty((x.shape[0], top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(value for value in inputs if isinstance(value, Tensor | None)))
    ctx.inputs = [None if isinstance(value, Tensor) else value for value in inputs]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    tensors = iter(ctx.saved_tensors)
    inputs = [next(tensors) if value is None else value for value in ctx.inputs]
    x_grad, weights_grad = torch.ops.awq.quantized_experts_backward(grad, *inputs)
    return x_grad, None, weights_grad, *[None] * (len(inputs) - 3)


_ROUTED = "Tensor x, Tensor indices, Tensor weights"
_QUANTIZED = (
    f"{_ROUTED}, str activation, {schema('gate_up')}, {schema('down')}, Tensor? gate_up_bias, Tensor? down_bias"
)

_route = register(
    "route",
    "(Tensor x, Tensor router, int top_k, bool normalize, Tensor? bias) -> (Tensor, Tensor)",
    _run_route,
    _fake_route,
)
_dense = register(
    "dense_experts", f"({_ROUTED}, Tensor gate_up, Tensor down, str activation) -> Tensor", _run_dense, _fake
)

_op = declare("quantized_experts", f"({_QUANTIZED}) -> Tensor", _run_flattened, _fake)
_op.register_autograd(_backward, setup_context=_save_for_backward)

# An op of its own, since a compiler can't trace a loop over the experts that happen to be in use.
declare(
    "quantized_experts_backward",
    f"(Tensor grad, {_QUANTIZED}) -> (Tensor, Tensor)",
    _run_backward,
    lambda grad, x, indices, weights, *_: (_fake(x), _fake(weights)),
)
