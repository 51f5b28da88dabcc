"""A transformers model's rotary embedding. Its own module computes the tables, so every scaling is transformers'."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from awq.engine.mirror.checks import UnsupportedError, trunk_of
from awq.engine.mirror.families import Family
from awq.engine.weights import Rotary
from awq.hf.context import scalings, stated_context

FULL, SLIDING = "full_attention", "sliding_attention"  # transformers' types of layers, each with a table
UNTURNED, SCALED_QUERIES = "unturned", "scaled queries"  # tables of our own
FIXED_SCALINGS = ("default", "linear", "llama3", "yarn")


def read_rotary(model: Any, family: Family, context: int) -> tuple[Rotary, int | None]:
    """The rotary embedding, and the length past which a dynamic scaling changes with each token, if there is one."""
    short: tuple[int, ...] = ()
    dynamic_limit = None
    for kind, original, _ in scalings(model.config.get_text_config()):
        if kind == "longrope":
            short = (original or context,)
        elif kind == "dynamic":
            dynamic_limit = stated_context(model.config) or context
        elif kind not in FIXED_SCALINGS:
            raise UnsupportedError(f"the engine doesn't know the rotary scaling {kind!r}")
    table = partial(_table, trunk_of(model), family, model.device, dynamic_limit is not None)
    return Rotary(table, spans=(*short, dynamic_limit or context)), dynamic_limit


def _table(trunk: Any, family: Family, device: torch.device, is_dynamic: bool, kind: str, positions: Tensor) -> Tensor:
    positions = positions.to(device)
    if kind == UNTURNED:
        return torch.tensor([1.0, 0.0], dtype=torch.float32, device=device).repeat(len(positions), 1)
    module = trunk.rotary_emb
    if kind == SLIDING:
        module = getattr(trunk, "rotary_emb_local", module)
    extra = [kind] if "layer_type" in inspect.signature(module.forward).parameters else []
    like = torch.empty(0, dtype=torch.float32, device=device)
    indices = positions[None] if family.position_axes == 1 else positions.expand(family.position_axes, 1, -1)
    if is_dynamic:
        module(like, indices[..., :1], *extra)  # a short call undoes what a long one has changed
    cos, sin = (each.flatten(0, -3)[0] for each in module(like, indices, *extra))
    pairs = cos.shape[-1] // 2 if family.repeats_angles else cos.shape[-1]
    table = torch.cat([cos[:, :pairs], sin[:, :pairs]], dim=1)
    return table * _query_scales(trunk.config, positions)[:, None] if kind == SCALED_QUERIES else table


def _query_scales(config: Any, positions: Tensor) -> Tensor:
    settings = config.rope_parameters
    contexts = positions // settings["original_max_position_embeddings"]
    return 1 + settings["llama_4_scaling_beta"] * contexts.float().log1p()
