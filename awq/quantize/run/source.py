"""The model to quantize, on disk or in memory, which is only ever taken a part at a time."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

import torch
from torch import nn
from transformers import PreTrainedModel

from awq.hf.devices import running_dtype
from awq.hf.tree import working_copy
from awq.quantize.trace.blocks import find_blocks
from awq.support.memory import free_memory
from awq.support.messages import get_logger

logger = get_logger(__name__)

MAX_WRITER_SHARE = 0.7  # of the device's free memory; the rest is for the cache


class Source(Protocol):
    """`awq.hf.weights.Weights` is one."""

    def load(
        self, name: str, device: torch.device, dtype: torch.dtype | None = None, without: Collection[str] = ()
    ) -> Any:
        """A copy of a module, or of the model for "". The modules in `without` stay on the meta device."""


class InMemory:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def load(
        self, name: str, device: torch.device, dtype: torch.dtype | None = None, without: Collection[str] = ()
    ) -> Any:
        module, meta = self._model.get_submodule(name), torch.device("meta")
        empty = {part: working_copy(module.get_submodule(part), meta, dtype) for part in without}
        return working_copy(module, device, dtype, empty).eval()


def load_writer(model: PreTrainedModel, source: Source, device: torch.device) -> PreTrainedModel:
    """A copy that can generate. If it doesn't fit on the device, each block is fetched for each token."""
    dtype = running_dtype(model.dtype, device)
    size = sum(p.numel() * dtype.itemsize for p in model.parameters() if (p.device, p.dtype) != (device, dtype))
    if size <= MAX_WRITER_SHARE * free_memory(device):
        return source.load("", device, dtype)
    logger.warning(
        "The model is too large for %s to hold, so it writes its calibration text one block at a time, which is slow. "
        "Giving text with --calib (calib_data) saves that.",
        device,
    )
    return load_streaming(model, source, device)


def load_streaming(model: PreTrainedModel, source: Source, device: torch.device) -> PreTrainedModel:
    """A copy that can run, and holds each block only while that runs."""
    dtype = running_dtype(model.dtype, device)

    def fetching(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: source.load(name, device, dtype)(*args, **kwargs)

    blocks = list(find_blocks(model))
    streaming = source.load("", device, dtype, without=blocks)
    for name in blocks:
        block: nn.Module = streaming.get_submodule(name)
        block.forward = fetching(name)
    return streaming
