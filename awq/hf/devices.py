"""Where a model runs, and in which type."""

import torch

from awq.errors import InputError, KernelError
from awq.ops import cuda_support

CPU = torch.device("cpu")
DeviceLike = str | int | torch.device | None
FLOAT_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def resolve_device(device: DeviceLike) -> torch.device:
    """The device that a user means. None and "auto" are the current GPU if there is one, and otherwise the CPU."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    unknown = InputError(f"{device!r} is not a device that awq runs on. Give one device: cpu, cuda or cuda:N.")
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise unknown from error
    if resolved.type == "cpu":
        return CPU
    if resolved.type != "cuda":
        raise unknown
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not 0 <= (resolved.index or 0) < count:
        raise InputError(f"There is no {resolved}: torch sees {count} GPUs. Use cpu, or run `awq doctor` to see why.")
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)


def resolve_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """The dtype that a user means. None and "auto" give None, which leaves the choice to the caller."""
    if dtype is None or dtype == "auto":
        return None
    if (resolved := FLOAT_TYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise InputError(f"The dtype must be float32, float16, bfloat16 or auto, not {dtype!r}.")
    return resolved


def running_dtype(stored: torch.dtype, device: torch.device, overflows_float16: bool = False) -> torch.dtype:
    """The fastest type for a model: most CPUs emulate 16-bit arithmetic, and the GPU kernels are made for it."""
    if device.type == "cpu":
        return torch.float32
    try:
        supported = cuda_support.dtypes(device)
    except KernelError:  # the layers say why when they take the slow path
        supported = cuda_support.DTYPES
    if overflows_float16:
        return torch.bfloat16 if torch.bfloat16 in supported else torch.float32
    return stored if stored in supported else torch.float16
