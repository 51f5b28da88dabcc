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
from awq.support.messages import get_logger

logger = get_logger(__name__)

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

HUGE_PAGE = 2 << 20  # bytes

Tensors = Sequence[Tensor | None]

# The structs of awq_cpu/kernels.h, in the order of its Kernels: addresses, integers and doubles.
_FIELDS = {
    "w4a16": "4P5q",
    "rms_norm": "4P3qd",
    "gated_activation": "2P4q",
    "rotate_and_cache": "9P13qd",
    "cached_attention": "9P19q2d",
    "build_screen": "2P3q",
    "logits": "4P6q",
    "route": "4P6q",
    "quantized_experts": "6P9q",
    "add_shared_expert": "5P3q",
    "norm_queries_and_keys": "4P4q2d",
    "quantize_and_cache": "11P15q",
    "transform_tokens": "3P4qd",
    "quantize_tokens": "4P5qd",
    "integer_matmul": "5P6qd",
}


class _Listener(threading.local):
    on_launch: Callable[[bytes, Tensors], None] | None = None


listener = _Listener()


def launcher(kernel: str) -> Callable[..., None]:
    """A function of the kernel's tensors, as one sequence, and then of its numbers."""
    pack = functools.partial(struct.Struct("q" + _FIELDS[kernel]).pack, list(_FIELDS).index(kernel))

    def launch(tensors: Tensors, *numbers: float) -> None:
        call = pack(*[0 if tensor is None else tensor.data_ptr() for tensor in tensors], *numbers)
        run(call, tensors)
        if listener.on_launch:
            listener.on_launch(call, tensors)

    return launch


def run(launches: bytes, tensors: Tensors) -> None:
    """`tensors` are those whose addresses the launches hold, which must outlive the call."""
    extension().run(launches, torch.get_num_threads())


def dtype_number(dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise KernelError(f"The CPU kernels take fp32, bf16 or fp16 inputs, not {dtype}. Convert the model to one.")
    return DTYPES.index(dtype)


def heads(q: Tensor, keys: Tensor, values: Tensor) -> tuple[int, ...]:
    """The struct Heads."""
    slots, key_heads, _ = keys.shape
    return q.shape[1], key_heads, q.shape[2], slots, *keys.stride()[:2], *values.stride()[:2]


def on_huge_pages(empty: Tensor) -> Tensor:
    """Asks Linux for them, for weights that are yet to be written. A core streams from them about a sixth faster."""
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
