"""How exact fp32 matrix products are. The caller's setting is always restored."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def exact_fp32() -> AbstractContextManager[None]:
    """Exact products, for anything that solves with a Hessian or checks a fold."""
    return _products(tf32=False)


def fast_fp32(device: torch.device) -> AbstractContextManager[None]:
    """TF32 on a GPU: several times as fast, with factors of 11 bits but fp32's range and sums.

    That is sound for a forward pass, which will run in 16 bits anyway, and for a Hessian, which is then that of the
    rounded inputs.
    """
    return _products(tf32=device.type == "cuda")


@contextmanager
def _products(*, tf32: bool) -> Iterator[None]:
    try:
        before = torch.get_float32_matmul_precision()
    except RuntimeError:  # the caller used torch's per-backend switch, which must not be mixed with the global one
        matmul = torch.backends.cuda.matmul
        before, wanted = matmul.fp32_precision, "tf32" if tf32 else "ieee"

        def choose(precision: str) -> None:
            matmul.fp32_precision = precision
    else:
        choose, wanted = torch.set_float32_matmul_precision, "high" if tf32 else "highest"
    if before == wanted:
        yield
        return
    choose(wanted)
    try:
        yield
    finally:
        choose(before)
