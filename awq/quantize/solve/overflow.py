"""The largest activations of a finished block. Calibration runs in fp32, which hides an overflow of float16."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from awq.errors import InputError
from awq.quantize.run.distributed import Workers
from awq.quantize.solve.checks import require_finite
from awq.quantize.solve.fp32_block import WorkingBlock
from awq.quantize.solve.routing import RoutedExperts, peak

FLOAT16_MAX = torch.finfo(torch.float16).max


class Peaks:
    """The peaks of each layer's inputs and outputs while `hooks` lasts. `layers` are in the order that they run."""

    def __init__(
        self,
        block: WorkingBlock,
        layers: Sequence[str],
        mixtures: Sequence[RoutedExperts],
        device: torch.device,
        hooks: ExitStack,
    ) -> None:
        self._block, self._layers, self._mixtures = block, layers, mixtures
        self._peaks = torch.zeros(len(layers), dtype=torch.float32, device=device)

        def visit(position: int, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
            self._add(position, args[0])
            self._add(position, output)

        for position, name in enumerate(self._layers):
            hooks.enter_context(self._block.module.get_submodule(name).register_forward_hook(partial(visit, position)))

    def add_block_output(self, hidden: Tensor) -> None:
        """The block's output counts as the last layer's."""
        if self._layers:
            self._add(-1, hidden)

    def past_float16(self, workers: Workers) -> list[str]:
        """The layers that float16 can't run. If that is the model's own type, the first of them is refused."""
        # Experts come first: their overflow shows in the block's output too, which would blame the last plain layer.
        layers = [*(name for mixture in self._mixtures for name in mixture.experts.layers()), *self._layers]
        own = torch.cat([*(mixture.peaks.flatten() for mixture in self._mixtures), self._peaks])
        peaks = workers.join_rows(own[None]).amax(0)
        require_finite(self._block.name, layers, "Its outputs are NaN or overflow", peaks[:, None])
        past = {name: value for name, value in zip(layers, peaks.tolist(), strict=True) if value > FLOAT16_MAX}
        types = {name: each.stored_weights(0)[0].dtype for each in self._mixtures for name in each.experts.layers()}
        for name, value in past.items():
            if (types.get(name) or self._block.stored_type(f"{name}.weight")) is torch.float16:
                raise InputError(
                    f"Can't quantize {self._block.name}.{name}. Its activations reach {value:.3g}, and overflow the "
                    "model's float16. Quantize the model in bfloat16 instead: load or save it in that type."
                )
        return list(past)

    def _add(self, position: int, values: Tensor) -> None:
        if values.numel():
            self._peaks[position] = self._peaks[position].maximum(peak(values).to(self._peaks))  # which keeps a NaN
