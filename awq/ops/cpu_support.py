"""How the ops call the CPU extension: each call is packed into bytes, which a tape can keep and run again."""

import ctypes
import functools
import mmap
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from awq import _native
from awq.errors import InputError, KernelError
from awq.ops.cpu_structs import KERNELS
from awq.ops.structs import Fields, Tensors, bind, format_of
from awq.support.messages import get_logger

logger = get_logger(__name__)

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

HUGE_PAGE = 2 << 20  # bytes


class _Listener(threading.local):
    on_launch: Callable[[bytes, Tensors], None] | None = None


listener = _Listener()


def launcher(declaration: Callable[Fields, object]) -> Callable[Fields, None]:
    """A function that runs the kernel of one of `cpu_structs.KERNELS`, and takes that struct's fields by name."""
    pack = functools.partial(struct.Struct("q" + format_of(declaration)).pack, KERNELS.index(declaration))

    def launch(values: Sequence[float], tensors: Tensors) -> None:
        call = pack(*values)
        run(call, tensors)
        if listener.on_launch:
            listener.on_launch(call, tensors)

    return bind(declaration, launch)


def run(launches: bytes, tensors: Tensors) -> None:
    """Runs packed launches. `tensors` are those whose addresses they hold, which must outlive the call."""
    extension().run(launches, torch.get_num_threads())


def dtype_number(dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise KernelError(f"The CPU kernels take fp32, bf16 or fp16 inputs, not {dtype}. Convert the model to one.")
    return DTYPES.index(dtype)


def on_huge_pages(empty: Tensor) -> Tensor:
    """Asks Linux for huge pages, for weights yet to be written. A core streams from them about a sixth faster."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if advice is not None and empty.is_cpu and type(empty) is Tensor:
        skipped = -empty.data_ptr() % HUGE_PAGE
        if (length := (empty.nbytes - skipped) // HUGE_PAGE * HUGE_PAGE) > 0:  # a refusal costs only speed
            ctypes.CDLL(None).madvise(ctypes.c_void_p(empty.data_ptr() + skipped), ctypes.c_size_t(length), advice)
    return empty


def trim_heap() -> None:
    """Hands freed memory back to the system. glibc keeps blocks of up to 32 MB, and they count as the process's."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@functools.cache
def extension() -> ModuleType:
    native = _native.load("cpu")
    try:
        native.instruction_set()
    except ValueError as error:
        raise InputError(str(error)) from None  # not a KernelError, which would only lead to the slow path
    if not native.is_threaded():
        logger.warning("The CPU kernels run on %s. Install a torch that was built with OpenMP.", native.threading())
    return native
