"""The largest activations of a finished block. Calibration runs in fp32, which hides an overflow of float16."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from awq.errors import InputError
from awq.quantize.checks import require_finite
from awq.quantize.team import Team
from awq.quantize.working import WorkingBlock

FLOAT16_MAX = torch.finfo(torch.float16).max


class Peaks:
    """Of each layer's inputs and outputs. `layers` are in the order of their running."""

    def __init__(self, block: WorkingBlock, layers: Sequence[str], device: torch.device) -> None:
        self._block, self._layers = block, layers
        self._peaks = torch.zeros(len(layers), dtype=torch.float32, device=device)

    def watch(self, hooks: ExitStack) -> None:
        def visit(position: int, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
            self._add(position, args[0])
            self._add(position, output)

        for position, name in enumerate(self._layers):
            hooks.enter_context(self._block.module.get_submodule(name).register_forward_hook(partial(visit, position)))

    def add_block_output(self, hidden: Tensor) -> None:
        """It counts as the last layer's."""
        if self._layers:
            self._add(-1, hidden)

    def past_float16(self, team: Team) -> list[str]:
        """The layers that float16 can't run. If that is the model's own type, the first of them is refused."""
        peaks = team.join_rows(self._peaks[None]).amax(0)
        require_finite(self._block.name, self._layers, "Its outputs are NaN or overflow", peaks[:, None])
        past = {name: peak for name, peak in zip(self._layers, peaks.tolist(), strict=True) if peak > FLOAT16_MAX}
        for name, peak in past.items():
            if self._block.stored_type(f"{name}.weight") is torch.float16:
                raise InputError(
                    f"Can't quantize {self._block.name}.{name}. Its activations reach {peak:.3g}, and overflow the "
                    "model's float16. Quantize the model in bfloat16 instead: load or save it in that type."
                )
        return list(past)

    def _add(self, position: int, values: Tensor) -> None:
        if values.numel():
            peak = values.abs().amax().to(self._peaks)
            self._peaks[position] = torch.maximum(self._peaks[position], peak)  # which keeps a NaN
