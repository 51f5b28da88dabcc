"""The CPU's counterpart of a CUDA graph: many kernels in one call from Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from awq.errors import InputError, KernelError
from awq.ops import cpu_support
from awq.ops.structs import Tensors

# Torch functions that neither read nor write a tensor's values.
_DESCRIBE = {"__len__", "data_ptr", "dim", "is_contiguous", "is_floating_point", "numel", "size", "stride"}
_HARMLESS = _DESCRIBE | {"empty", "empty_like", "new_empty", "_set_grad_enabled"}
# These do neither as long as they return views. `__get__` is any attribute, such as `shape` or `T`.
_SLICE = {"__getitem__", "chunk", "narrow", "select", "split", "unbind"}
_RESHAPE = {"flatten", "permute", "reshape", "squeeze", "transpose", "unflatten", "unsqueeze", "view"}
_MAY_VIEW = _SLICE | _RESHAPE | {"__get__", "contiguous", "detach", "float", "to"}


class Tape:
    """Records the CPU kernels that one thread runs, and runs them again on the same tensors, which it keeps alive.

    Nothing else can be recorded. A torch op still runs, but leaves a `gap`, and then the tape refuses to replay.
    """

    def __init__(self) -> None:
        self.gap: str | None = "Nothing has been recorded."
        self._launches = b""
        self._tensors: list[Tensor] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Replaces what the tape held. Unlike a CUDA graph's capture, this also runs the kernels."""
        if cpu_support.listener.on_launch:
            raise InputError("This thread is already recording a tape. Finish that one first.")
        calls: list[tuple[bytes, Tensors]] = []
        watch = _TorchWatch()
        self.gap = "The recording didn't finish."
        cpu_support.listener.on_launch = lambda launch, tensors: calls.append((launch, tensors))
        try:
            with watch:
                yield
        finally:
            cpu_support.listener.on_launch = None
        self._launches = b"".join(launch for launch, _ in calls)
        # Aliases of our own, which keep the memory even if a tensor's owner gives it new `data`.
        self._tensors = [tensor.detach() for _, tensors in calls for tensor in tensors if tensor is not None]
        self.gap = watch.missed and f"It would leave out torch's `{watch.missed}`, which isn't one of awq's kernels."

    def replay(self) -> None:
        """Runs the kernels, without the GIL, on what their tensors hold now."""
        if self.gap:
            raise KernelError(f"This tape can't be replayed. {self.gap}")
        if cpu_support.listener.on_launch:
            cpu_support.listener.on_launch(self._launches, self._tensors)
        cpu_support.run(self._launches, self._tensors)


class _TorchWatch(TorchFunctionMode):
    """Notes the first torch function that touches values."""

    missed: str | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        name = getattr(func, "__name__", "function")
        if name not in _HARMLESS and not (name in _MAY_VIEW and _copies_nothing(args, result)):
            self.missed = self.missed or name
        return result


def _copies_nothing(arguments: tuple[Any, ...], result: object) -> bool:
    if type(result) is tuple and result:
        result = result[0]
    if not isinstance(result, Tensor):
        return True
    if not arguments or _holds_tensor(arguments[1:]):
        return False  # an index or a size that is a tensor has been read
    return result is arguments[0] or result.untyped_storage().data_ptr() == arguments[0].untyped_storage().data_ptr()


def _holds_tensor(value: object) -> bool:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    return any(map(_holds_tensor, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor)
