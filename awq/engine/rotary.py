"""Tables of cosines and sines. The model's own rotary module computes them, so every scaling is transformers'."""

import inspect
from typing import Any

import torch
from torch import Tensor

from awq.engine.families import UnsupportedError
from awq.hf.context import context_length, scalings, stated_context

FULL, SLIDING = "full_attention", "sliding_attention"
FIXED_SCALINGS = ("default", "linear", "llama3", "yarn")


class Rotary:
    def __init__(self, model: Any) -> None:
        self._trunk, self._device = model.model, model.device
        config = model.config
        self.context: int = context_length(config) or config.max_position_embeddings
        self._fixed = self.context  # tokens up to which the frequencies don't change with each one
        self._switch: int | None = None  # sequences longer than this have other frequencies
        self._is_dynamic = False

        for kind, original, _ in scalings(config):
            if kind == "longrope":
                self._switch = original or self.context
            elif kind == "dynamic":
                self._is_dynamic, self._fixed = True, stated_context(config) or self.context
            elif kind not in FIXED_SCALINGS:
                raise UnsupportedError(f"the engine doesn't know the rotary scaling {kind!r}")

    def check(self, total: int) -> None:
        if self._is_dynamic and total > self._fixed:
            raise UnsupportedError("dynamic rotary scaling changes with each token past the model's original context")

    def span(self, length: int) -> int:
        """The longest text that has the same frequencies as one of this length."""
        return self._switch if self._switch is not None and length <= self._switch else self._fixed

    def table(self, layer_type: str, positions: Tensor) -> Tensor:
        """fp32 [positions, R]: R / 2 cosines, then the sines. The positions start at 0."""
        module = self._trunk.rotary_emb
        if layer_type == SLIDING:
            module = getattr(self._trunk, "rotary_emb_local", module)
        extra = [layer_type] if "layer_type" in inspect.signature(module.forward).parameters else []
        like = torch.empty(0, dtype=torch.float32, device=self._device)
        indices = positions.to(self._device)[None]
        if self._is_dynamic:
            module(like, indices[:, :1], *extra)  # a short call undoes what a long one has changed
        cos, sin = module(like, indices, *extra)
        half = cos.shape[-1] // 2
        return torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
