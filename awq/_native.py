"""Finds and loads the compiled extensions, and says what to do when one won't load."""

import functools
import importlib
import importlib.util
from types import ModuleType
from typing import Literal

from awq.errors import KernelError

Backend = Literal["cpu", "cuda"]

_HOW_TO_GET: dict[Backend, str] = {
    "cpu": "Install a wheel, or run `pip install .` in the checkout with a C++ compiler at hand.",
    "cuda": "Install a CUDA wheel (a version ending in +cu121, +cu128 or +cu130), or build with nvcc and AWQ_CUDA=1.",
}


def is_built(backend: Backend) -> bool:
    return importlib.util.find_spec(f"awq._{backend}") is not None


@functools.cache
def load(backend: Backend) -> ModuleType:
    """The extension module. The CUDA one imports without a driver, and needs one only to launch."""
    if not is_built(backend):
        raise KernelError(f"This install of awq has no {backend.upper()} kernels. {_HOW_TO_GET[backend]}")
    try:
        return importlib.import_module(f"awq._{backend}")
    except (ImportError, OSError) as error:
        raise KernelError(f"awq's {backend.upper()} kernels didn't load: {error}. {_HOW_TO_GET[backend]}") from error
