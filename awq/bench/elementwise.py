"""The kernels between the matmuls, at Llama-3-8B's sizes, beside torch's own where it has them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from awq.bench.attention import HEAD_SIZE, HEADS, KEY_HEADS, MAX_COPIES, MODEL
from awq.bench.spec import OURS, Call, Op, Point, Provider, Settings, Workload, random_tokens
from awq.bench.timing import copies_past_cache
from awq.ops import activation, norm, rotary
from awq.ops.activation import reference as activation_reference
from awq.ops.kv_cache import LayerCache
from awq.ops.norm import reference as norm_reference
from awq.ops.rotary import reference as rotary_reference
from awq.ops.w4a16.reference import TOLERANCE

HIDDEN, INTERMEDIATE = MODEL.hidden, MODEL.intermediate
EPS = 1e-5


class _Ways(NamedTuple):
    ours: Call
    peer: Call | None
    reference: Call
    traffic: float  # bytes moved for each byte of the input


def _norm(x: Tensor) -> _Ways:
    weight = torch.linspace(0.5, 1.5, HIDDEN, device=x.device)
    narrow_weight = weight.to(x.dtype)
    return _Ways(
        lambda x: norm.rms_norm(x, weight, EPS),
        lambda x: torch.nn.functional.rms_norm(x, (HIDDEN,), narrow_weight, EPS),
        lambda x: norm_reference.rms_norm(x, None, weight, EPS),
        2,
    )


def _activation(x: Tensor) -> _Ways:
    return _Ways(
        lambda x: activation.gated_activation(x, "silu"),
        lambda x: torch.nn.functional.silu(x[:, :INTERMEDIATE]) * x[:, INTERMEDIATE:],
        lambda x: activation_reference.gated_activation(x, "silu"),
        1.5,
    )


def _rotary(x: Tensor) -> _Ways:
    positions = torch.arange(len(x), dtype=torch.int32, device=x.device)
    angles = positions[:, None] * torch.logspace(0, -4, HEAD_SIZE // 2, device=x.device)
    where = (positions, positions, torch.cat([angles.cos(), angles.sin()], dim=1))
    keys, values = x.new_empty(2, KEY_HEADS, len(x), HEAD_SIZE).transpose(1, 2)
    return _Ways(
        lambda x: rotary.rotate_and_cache(x, *where, keys, values),
        None,
        lambda x: rotary_reference.rotate_and_cache(
            x, *where, LayerCache(keys.float(), values.float()), False, None, None, EPS
        ),
        2,
    )


def on_own_copies(x: Tensor, functions: Mapping[str, Call]) -> dict[str, Provider]:
    """Each call reads a copy of x of its own, so that none finds it in a cache."""
    inputs = [x.clone() for _ in range(min(copies_past_cache(x.nbytes, x.device), MAX_COPIES))]

    def on_each_input(function: Call) -> list[Call]:
        return [functools.partial(lambda own, _: function(own), own) for own in inputs]

    return {name: functools.partial(on_each_input, function) for name, function in functions.items()}


def _point(settings: Settings, features: int, make: Callable[[Tensor], _Ways], tokens: int) -> Point:
    x = random_tokens(tokens, features, settings.dtype, settings.device)
    ours, peer, reference, traffic = make(x)
    providers = on_own_copies(x, {OURS: ours} | ({"torch": peer} if peer else {}))
    return Point(x, reference(x.float()), 0, int(x.nbytes * traffic), providers)


def _op(purpose: str, features: int, make: Callable[[Tensor], _Ways]) -> Op:
    def workloads(settings: Settings) -> Iterator[Workload]:
        point = functools.partial(_point, settings, features, make)
        yield Workload(f"{features} features", point, TOLERANCE[settings.dtype])

    return Op(purpose, "device", workloads, {"cuda": (1, 2048), "cpu": (1, 512)})


OPS = {
    "norm": _op("RMSNorm", HIDDEN, _norm),
    "activation": _op("SiLU(gate) * up", 2 * INTERMEDIATE, _activation),
    "rotary": _op("the rotary embedding with the cache write", (HEADS + 2 * KEY_HEADS) * HEAD_SIZE, _rotary),
}
