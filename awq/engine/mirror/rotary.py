"""A transformers model's rotary embedding. Its own module computes the tables, so every scaling is transformers'."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from awq.engine.mirror.checks import UnsupportedError
from awq.engine.weights import Rotary
from awq.hf.context import scalings, stated_context

FULL, SLIDING = "full_attention", "sliding_attention"
FIXED_SCALINGS = ("default", "linear", "llama3", "yarn")


def read_rotary(model: Any, context: int) -> tuple[Rotary, int | None]:
    """The rotary embedding, and the length past which a dynamic scaling changes with each token, if there is one."""
    short: tuple[int, ...] = ()
    dynamic_limit = None
    for kind, original, _ in scalings(model.config):
        if kind == "longrope":
            short = (original or context,)
        elif kind == "dynamic":
            dynamic_limit = stated_context(model.config) or context
        elif kind not in FIXED_SCALINGS:
            raise UnsupportedError(f"the engine doesn't know the rotary scaling {kind!r}")
    table = partial(_table, model.model, model.device, dynamic_limit is not None)
    return Rotary(table, spans=(*short, dynamic_limit or context)), dynamic_limit


def _table(trunk: Any, device: torch.device, is_dynamic: bool, layer_type: str, positions: Tensor) -> Tensor:
    module = trunk.rotary_emb
    if layer_type == SLIDING:
        module = getattr(trunk, "rotary_emb_local", module)
    extra = [layer_type] if "layer_type" in inspect.signature(module.forward).parameters else []
    like = torch.empty(0, dtype=torch.float32, device=device)
    indices = positions.to(device)[None]
    if is_dynamic:
        module(like, indices[:, :1], *extra)  # a short call undoes what a long one has changed
    cos, sin = module(like, indices, *extra)
    half = cos.shape[-1] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
