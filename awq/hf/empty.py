"""Constructing modules with no weights and in a given type, without touching any setting that other threads see."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MAX_TENSORS = 500_000  # far beyond any model; more would only fill the memory with empty modules
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)  # a cast would touch their memory

_building = threading.local()  # its `count` is that of the parameters so far, while this thread is building
_lock = threading.RLock()  # transformers imports and patches its classes on first use, which two threads can't share


@contextmanager
def empty_weights(dtype: torch.dtype) -> Iterator[None]:
    """In this thread, parameters go to the meta device, and new tensors take `dtype` as if it were torch's default."""
    with _lock, _Factories(dtype), torch.random.fork_rng(devices=[]):
        _building.count = 0
        try:
            yield
        finally:
            del _building.count


class _Factories(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        # As torch's layers call it. Weights that are allocated only to be dropped leave holes in the heap.
        if func is torch.empty and kwargs.get("device", "") is None:
            kwargs = {**kwargs, "device": "meta"}
        is_typed = func in (Tensor.float, torch.from_numpy) or kwargs.get("dtype") is not None  # or Python's `bool`
        if is_typed or any(map(_names_a_type, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        result = func(*args, **{**kwargs, "dtype": self._dtype} if func in _FACTORIES else kwargs)
        is_default = isinstance(result, Tensor) and result.dtype is torch.get_default_dtype()
        return result.to(self._dtype) if is_default else result


def _names_a_type(argument: object) -> bool:
    """Whether it decides the type of a floating-point result, in place of torch's default."""
    is_array = hasattr(argument, "dtype") and not isinstance(argument, Tensor)
    return (
        is_array or isinstance(argument, torch.dtype) or (isinstance(argument, Tensor) and argument.is_floating_point())
    )


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if not hasattr(_building, "count"):
        return None
    _building.count += 1
    if _building.count > MAX_TENSORS:
        raise ValueError(f"it has more than {MAX_TENSORS:,} tensors")
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=parameter.requires_grad)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


# Once and for good: adding or removing a hook would break another thread's loop over torch's table of them.
_register: Any = nn.modules.module.register_module_parameter_registration_hook  # its annotation omits the result
_register(_to_meta)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
