"""Launching CUDA kernels: whether this build can on a device, and what to do if it can't."""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from awq import _native
from awq.errors import AWQError, KernelError
from awq.ops.structs import Fields, Tensors, bind, format_of

OLDEST_CARD = (7, 5)
DTYPES = (torch.float16, torch.bfloat16)
VECTOR_BYTES = 16  # the kernels move values in pieces of this size
VECTOR_VALUES = 8
MAX_NORM_FEATURES = 16384


@functools.cache
def extension(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """The kernels, if they can run on this device in this dtype."""
    offered = dtypes(device)
    if dtype not in DTYPES:
        raise KernelError(f"The CUDA kernels take fp16 or bf16 inputs, not {dtype}. Convert the model to one.")
    if dtype not in offered:
        raise KernelError("Turing's tensor cores have no bf16. Convert the model to fp16.")
    return _native.load("cuda")


def dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """What the kernels take on this device. Raises KernelError if they can't run there."""
    return (torch.float16,) if device_code(device) == "75" else DTYPES


def declined(name: str, error: Exception) -> AWQError:
    return KernelError(f"There is no CUDA {name} for this size: {error}. Use a size that it takes.")


def launcher(
    name: str,
    declaration: Callable[Fields, object],
    device: torch.device,
    dtype: torch.dtype,
    *options: int,
    refusal: Callable[[str, Exception], AWQError] = declined,
) -> Callable[Fields, Any]:
    """A function that takes a struct's fields by name, and calls the extension's `name` for the current stream.

    `dtype` is that of the kernel's 16-bit values. `options` follow the struct, and `refusal` makes the error for a
    size that the kernel doesn't take.
    """
    function, index = getattr(extension(device, dtype), name), device.index
    pack, current_stream = struct.Struct(format_of(declaration)).pack, torch._C._cuda_getCurrentRawStream

    def start(values: Sequence[float], tensors: Tensors) -> Any:
        try:
            return function(pack(*values), *options, current_stream(index), index)
        except (ValueError, struct.error) as error:
            raise refusal(name, error) from None
        except RuntimeError as error:  # not a KernelError, which would only lead to the slow path
            raise AWQError(f"awq's {name} didn't launch on {device}: {error}. Run `awq doctor`.") from None

    return bind(declaration, start)


if not TYPE_CHECKING:  # the cache's type would hide the fields' from mypy
    launcher = functools.cache(launcher)


def is_aligned(tensor: Tensor, boundary: int = VECTOR_BYTES) -> bool:
    """Whether each of the tensor's rows starts at a multiple of so many bytes."""
    row_step = math.gcd(*tensor.stride()[:-1]) * tensor.element_size()
    return tensor.data_ptr() % boundary == 0 and row_step % boundary == 0


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if any of its rows would start inside a vector."""
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def version_text(version: int) -> str:
    """A CUDA version such as "12.1", from CUDA's own 12010."""
    return f"{version // 1000}.{version % 1000 // 10}"


def device_code(device: torch.device) -> str:
    """The architecture of the code that the device will run, such as "80" or "90a"."""
    if device.type != "cuda" or torch.version.hip:
        kind = "AMD" if device.type == "cuda" else device.type
        raise KernelError(f"awq has no kernels for {kind} devices. Move the model to the CPU or an NVIDIA GPU.")
    native = _native.load("cuda")
    try:
        return native.device_code(device.index)
    except RuntimeError as error:
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        fix = remedy(str(error), capability, native.TOOLKIT, native.driver_version(), native.ARCHITECTURES)
        raise KernelError(f"awq's CUDA kernels can't run on {name}: {error}. {fix}") from None


def remedy(error: str, capability: tuple[int, int], toolkit: int, driver: int, architectures: str) -> str:
    card = "{}.{}".format(*capability)
    if capability < OLDEST_CARD:
        return f"Its compute capability is {card}, and awq needs 7.5 or later. Use the CPU."
    if driver // 1000 < toolkit // 1000 or "UnsupportedPtxVersion" in error:
        return (
            f"They were built with CUDA {version_text(toolkit)}, and the driver runs up to {version_text(driver)}. "
            "Update the driver, or install an awq wheel for an older CUDA."
        )
    if "NoKernelImage" in error or "InvalidDeviceFunction" in error:
        return (
            f"This build has code for {architectures}, and the card is {card}. "
            f"Install a released wheel, or build with TORCH_CUDA_ARCH_LIST={card}."
        )
    return "Check the card and its free memory with nvidia-smi."
