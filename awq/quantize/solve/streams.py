"""Two streams of activations, through the original model and through the quantized one, and running a block on them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from awq.hf.tree import forwarding_to, map_tensors, tensors_in
from awq.quantize.solve.precision import fast_fp32
from awq.quantize.trace.chain import Call

# A larger stream is kept on the host. About six tensors of its size are alive at once, and a wide model needs the room.
MAX_STREAM_BYTES = 1.5e9
STREAM_SHARE = 1 / 12  # of the GPU's memory
BATCHES_PER_CHECK, MIN_BATCHES_TO_CHECK = 16, 4


class Streams(NamedTuple):
    """One batch's hidden states after a block of the original model, and of the quantized one."""

    original: Tensor
    quantized: Tensor

    def named(self, prefix: str = "") -> dict[str, Tensor]:
        """The streams by name. Low effort carries no quantized stream, and then one tensor serves as both."""
        rest = {} if self.quantized is self.original else {f"{prefix}quantized": self.quantized}
        return {f"{prefix}original": self.original, **rest}

    @classmethod
    def from_named(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> "Streams":
        original = tensors[f"{prefix}original"]
        return cls(original, tensors.get(f"{prefix}quantized", original))


@dataclass
class CalibrationBatch:
    """Calibration samples of one length, as they enter the current block. The tensors are replaced, never changed."""

    original: Tensor  # [samples, length, width]
    quantized: Tensor  # the same, after the blocks that are quantized so far
    calls: list[Call]  # one for each block
    held_out: bool = False  # carried along, and never fitted to

    def enter(self, index: int) -> None:
        """Take in whatever the model brings into the hidden states before a block."""
        if entry := self.calls[index].entry:
            is_one = self.quantized is self.original
            self.original = entry.after(self.original)
            self.quantized = self.original if is_one else entry.after(self.quantized)


class BlockRunner:
    """Runs an fp32 block on one batch at a time, and knows where whole streams are kept."""

    def __init__(self, block: nn.Module, index: int, batches: Sequence[CalibrationBatch], device: torch.device) -> None:
        self.block, self.batches, self.device = block, batches, device
        self.fitted = [number for number, batch in enumerate(batches) if not batch.held_out]
        self.held_out = [number for number, batch in enumerate(batches) if batch.held_out]
        self.current = 0  # the number of the batch that is running, for hooks
        self._index = index
        self._outputs: dict[str, dict[int, Any]] = {}
        self._on_host = device.type == "cuda" and not _fit_on_gpu(batches, device)
        for batch in batches:
            if self._on_host and batch.original.is_cuda:
                batch.original, batch.quantized = self.keep(batch.original), self.keep(batch.quantized)

    def set_aside(self) -> list[int]:
        """Stop fitting to a few batches, if there are enough, and return them. The verdict's stay unseen that way."""
        aside = to_check_on(self.fitted)
        self.fitted = [number for number in self.fitted if number not in aside]
        self.held_out += aside
        return aside

    def run(self, number: int, hidden: Tensor, parameters: dict[str, Tensor] | None = None) -> Tensor:
        """The block's output for a batch, with `parameters` in the place of its own."""
        self.current = number

        def block(*args: Any, **kwargs: Any) -> Any:
            return functional_call(self.block, parameters, args, kwargs) if parameters else self.block(*args, **kwargs)

        with fast_fp32(self.device):
            hidden = hidden.to(self.device, non_blocking=True).to(torch.float32, copy=True)  # some blocks add in place
            return self.batches[number].calls[self._index].to(self.device)(block, hidden)

    def keep(self, tensor: Tensor) -> Tensor:
        """A copy, in the place where streams are kept."""
        if self._on_host:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor.detach())
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def fetch(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    @contextmanager
    def reusing(self, finished: Iterable[str]) -> Iterator[None]:
        """Each of these modules runs once for each batch, and from then on its output is recalled."""
        with ExitStack() as patches:
            for name in finished:
                module = self.block.get_submodule(name)
                recall = self._recalling(module.forward, self._outputs.setdefault(name, {}))
                patches.enter_context(forwarding_to(module, recall))
            yield

    def _recalling(self, forward: Callable[..., Any], outputs: dict[int, Any]) -> Callable[..., Any]:
        def recall(*args: Any, **kwargs: Any) -> Any:
            if self.current in outputs:
                return map_tensors(lambda kept: kept.to(self.device, copy=True), outputs[self.current])
            output = forward(*args, **kwargs)
            if sum(tensor.numel() for tensor in tensors_in(output)) <= self.batches[self.current].original.numel():
                outputs[self.current] = map_tensors(self.keep, output)
            return output

        return recall


def to_check_on(numbers: list[int]) -> list[int]:
    """The few of these batches that gradient descent leaves out, to see whether it has helped."""
    return numbers[::-BATCHES_PER_CHECK] if len(numbers) >= MIN_BATCHES_TO_CHECK else []


def _fit_on_gpu(batches: Sequence[CalibrationBatch], device: torch.device) -> bool:
    size = sum(batch.original.numel() for batch in batches) * torch.float32.itemsize
    return size <= min(MAX_STREAM_BYTES, STREAM_SHARE * torch.cuda.get_device_properties(device).total_memory)
