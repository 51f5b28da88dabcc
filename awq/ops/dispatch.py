"""What the ops share: registration with torch, the choice of kernel, and the fallback."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from awq.errors import InputError, KernelError
from awq.support.messages import get_logger

logger = get_logger(__name__)

Function = Callable[..., Tensor]
Result = TypeVar("Result")

_slow_calls = 0


def needs_dispatcher(x: Tensor) -> bool:
    """Whether a call is being traced. The dispatcher costs more than a launch, so other calls go around it."""
    return torch.compiler.is_compiling() or type(x) is not Tensor or torch._C._len_torch_dispatch_stack() > 0


def needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))


def autocast(x: Tensor) -> Tensor:
    """The input of a matmul, in autocast's dtype where that is on."""
    if torch._C._is_any_autocast_enabled() and x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def new_outputs(x: Tensor, outputs: int) -> tuple[Tensor, int]:
    """An empty result [..., outputs] for a matmul of x [..., inputs], and its number of tokens."""
    shape = x.shape
    # The usual ranks are spelt out, as a slice or a star would add a twentieth to the cost of a call.
    if (rank := len(shape)) == 2:
        return x.new_empty(shape[0], outputs), shape[0]
    if rank == 3:
        return x.new_empty(shape[0], shape[1], outputs), shape[0] * shape[1]
    return x.new_empty(*shape[:-1], outputs), shape[:-1].numel()


def declare(
    name: str, schema: str, run: Callable[..., Result], fake: Callable[..., Result], mutates: Sequence[str] = ()
) -> "torch.library.CustomOpDef":
    """Makes `torch.ops.awq.<name>`. A compiler traces `fake`, which gives the shapes of the results."""
    op = torch.library.custom_op(f"awq::{name}", run, mutates_args=mutates, schema=schema)
    op.register_fake(fake)
    return op


def register(name: str, schema: str, run: Function, fake: Function, mutates: Sequence[str] = ()) -> Function:
    """Declares an op that has no gradient, and returns the way to call it."""
    declare(name, schema, run, fake, mutates)
    op = getattr(torch.ops.awq, name).default

    def call(x: Tensor, *arguments: Any) -> Tensor:
        if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in (x, *arguments)):
            raise InputError(f"awq's {name} has no gradient. Call it under torch.no_grad().")
        return op(x, *arguments) if needs_dispatcher(x) else run(x, *arguments)

    return call


def run_kernel(reference: Callable[..., Result], x: Tensor, *arguments: Any) -> Result:
    """Calls the reference's namesake in the `cpu` or `cuda` module beside it; or, if that declines, the reference.

    A kernel declines by raising KernelError before it has done anything.
    """
    try:
        return kernel_of(reference, x.is_cpu)(x, *arguments)
    except KernelError as reason:
        warn_of_slow_path(str(reason))
        return reference(x, *arguments)


def slow_calls() -> int:
    """How many calls have fallen back to a reference so far. A reference may wait for the device."""
    return _slow_calls


def warn_of_slow_path(reason: str) -> None:
    global _slow_calls
    _slow_calls += 1
    warn_once(f"{reason} Until then, awq takes a much slower PyTorch path.")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)


def check_tensor(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    if tensor.shape != tuple(shape) or tensor.dtype is not dtype or tensor.device != device:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise InputError(f"`{name}` must be {dtype} {list(shape)} on {device}, not {found}.")


def check_floats(name: str, tensor: Tensor, axes: str) -> None:
    """Refuses all but floats with the named `axes`, such as "tokens, features". Only the first may be empty."""
    if tensor.dim() != axes.count(",") + 1 or not tensor.is_floating_point() or 0 in tensor.shape[1:]:
        raise InputError(f"`{name}` must be floats [{axes}], not {tensor.dtype} {list(tensor.shape)}.")


@functools.cache
def kernel_of(reference: Callable[..., Any], on_cpu: bool) -> Callable[..., Any]:
    package = reference.__module__.rpartition(".")[0]
    return getattr(importlib.import_module(f"{package}.{'cpu' if on_cpu else 'cuda'}"), reference.__name__)
