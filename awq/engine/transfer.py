"""Copies between the host and the device that never make the host wait for the steps that are queued."""

from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch import Tensor


def upload(columns: Iterable[Any], device: torch.device, out: Tensor | None = None) -> Tensor:
    """The columns end to end, as int32 and in one copy: at the start of `out`, or else in a new tensor."""
    words = torch.from_numpy(numpy.concatenate([numpy.asarray(column, dtype=numpy.int32) for column in columns]))
    if device.type == "cuda":
        words = words.pin_memory()  # torch reuses the buffer only when the copy has run
    if out is None:
        return words.to(device, non_blocking=True)
    out[: len(words)].copy_(words, non_blocking=True)
    return out


class Download:
    """Tensors on their way to the host, as they are once the work that is queued so far has run."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrival = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def lists(self) -> list[Any]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.tolist() for copy in self._copies]
