"""A layer of experts. awq does all of it, from the router on; most peers are timed on two matmuls alone."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from awq.bench.shapes import MODELS, ModelShape
from awq.bench.spec import OURS, SLACK, Call, Op, Point, Provider, Settings, Unavailable, Workload
from awq.bench.vllm_kernels import MarlinExperts
from awq.bench.w4a16 import checkpoint_tensors, humming_choice, humming_layer, stored_bytes
from awq.formats.plain import QuantizedWeight
from awq.ops import moe
from awq.ops.activation.reference import gated_activation
from awq.ops.moe import reference

ROUTERS = 12  # they take turns, so that a call's experts aren't in cache from the last one


@dataclass
class _RoutedLayer:
    settings: Settings
    count: int
    top_k: int
    hidden: int
    intermediate: int

    @functools.cached_property
    def experts(self) -> list[tuple[QuantizedWeight, QuantizedWeight]]:
        """Gate above up, and down."""

        def random(outputs: int, inputs: int, seed: int) -> QuantizedWeight:
            group_size = self.settings.group_size if self.settings.group_size > 0 else inputs
            return QuantizedWeight.random(outputs, inputs, group_size, self.settings.device, seed, self.settings.bits)

        return [
            (random(2 * self.intermediate, self.hidden, 2 * seed), random(self.hidden, self.intermediate, 2 * seed + 1))
            for seed in range(self.count)
        ]

    @functools.cached_property
    def stack(self) -> moe.Stack:
        def apart(both: QuantizedWeight, down: QuantizedWeight) -> Any:
            halves = zip(both.q.chunk(2), both.zeros.chunk(2), both.scales.chunk(2), strict=True)
            return (*(QuantizedWeight(*half, bits=both.bits) for half in halves), down)

        return moe.pack((apart(*expert) for expert in self.experts), self.count)

    @functools.cached_property
    def dense(self) -> list[Tensor]:
        return [
            torch.stack([weight.dequantize(self.settings.dtype) for weight in weights]).mT
            for weights in zip(*self.experts, strict=True)
        ]

    @functools.cached_property
    def marlin(self) -> MarlinExperts:
        return MarlinExperts(self.experts, self.settings.dtype)

    @functools.cached_property
    def humming(self) -> list[Any]:
        def load(weights: tuple[QuantizedWeight, ...]) -> Any:
            each = [checkpoint_tensors(weight) for weight in weights]
            tensors = {name: torch.stack([packed[name] for packed in each]) for name in each[0]}
            return humming_layer(weights[0], tensors, self.settings.dtype, num_experts=self.count)

        return [load(weights) for weights in zip(*self.experts, strict=True)]


def _ours(layer: _RoutedLayer, routers: Tensor) -> list[Call]:
    def call(router: Tensor, x: Tensor) -> Tensor:
        return moe.experts(x, *moe.route(x, router, layer.top_k), layer.stack)

    return [functools.partial(call, router) for router in routers]


def _two_matmuls(gate_up: Call, down: Call, inputs: Tensor) -> Call:
    """What lies between them is computed beforehand, from the peer's own first result."""
    between = gated_activation(gate_up(inputs), "silu")

    def call(_: Tensor) -> Tensor:
        gate_up(inputs)
        return down(between)

    return call


def _order(indices: Tensor) -> Tensor:
    return indices.flatten().argsort(stable=True)


def _ends(layer: _RoutedLayer, indices: Tensor) -> Tensor:
    return indices.flatten().bincount(minlength=layer.count).cumsum(0)


def _grouped_mm(layer: _RoutedLayer, x: Tensor, indices: Tensor) -> Call:
    if not hasattr(torch, "_grouped_mm") or (x.is_cuda and x.dtype is not torch.bfloat16):
        raise Unavailable("needs torch 2.8, and on a GPU --dtype bfloat16")
    ends = _ends(layer, indices).int()
    gate_up, down = (functools.partial(torch._grouped_mm, mat2=stack, offs=ends) for stack in layer.dense)
    return _two_matmuls(gate_up, down, x[_order(indices) // layer.top_k])


def _humming_matmul(matmul: Any, kind: str, slots: int) -> tuple[Any, int]:
    arguments, block = humming_choice(matmul, kind, slots)
    return functools.partial(matmul, **arguments), block


def _humming_sorted(layer: _RoutedLayer, x: Tensor, indices: Tensor) -> Call:
    starts = torch.nn.functional.pad(_ends(layer, indices), (1, 0))
    gate_up, down = (
        functools.partial(_humming_matmul(matmul, "grouped_contiguous", indices.numel())[0], expert_layout=starts)
        for matmul in layer.humming
    )
    return _two_matmuls(gate_up, down, x[_order(indices) // layer.top_k])


def _humming_indexed(layer: _RoutedLayer, x: Tensor, indices: Tensor) -> Call:
    def prepare(matmul: Any, top_k: int) -> Call:
        from humming.testing.data import generate_moe_tensors

        call, block = _humming_matmul(matmul, "indexed", indices.numel())
        *_, slots, experts, padded = generate_moe_tensors(indices.long(), layer.count, "indexed", block)
        return functools.partial(call, sorted_ids=slots, expert_ids=experts, num_tokens_padded=padded, top_k=top_k)

    both = _two_matmuls(prepare(layer.humming[0], layer.top_k), prepare(layer.humming[1], 1), x)
    return lambda x: both(x).unflatten(0, indices.shape)


def _marlin(layer: _RoutedLayer, x: Tensor, indices: Tensor) -> Call:
    gate_up, down = layer.marlin.matmuls(indices)
    both = _two_matmuls(gate_up, down, x)
    return lambda x: both(x).unflatten(0, indices.shape)


PEERS: dict[str, Callable[[_RoutedLayer, Tensor, Tensor], Call]] = {
    "grouped-mm": _grouped_mm,
    "marlin": _marlin,
    "humming": _humming_indexed,
    "humming-tma": _humming_sorted,
}


def _point(layer: _RoutedLayer, tokens: int) -> Point:
    device, dtype = layer.settings.device, layer.settings.dtype
    generator = torch.Generator(device).manual_seed(tokens)
    x = torch.randn(tokens, layer.hidden, generator=generator, device=device).to(dtype)
    routers = torch.randn(ROUTERS, layer.count, layer.hidden, generator=generator, device=device)
    routers = (routers / layer.hidden**0.5).to(dtype)
    routes = [moe.route(x, router, layer.top_k) for router in routers]
    indices, weights = routes[0]
    expected = reference.quantized_experts(x.float(), indices, weights, layer.stack, "silu")

    def summed(result: Tensor) -> Tensor:
        """A peer gives each slot's result: by token and choice, or else sorted by expert."""
        if result.shape == x.shape:
            return result
        by_slot = result if result.dim() == 3 else result[_order(indices).argsort()].unflatten(0, indices.shape)
        return (by_slot * weights[..., None]).sum(dim=1)

    def peer(make: Callable[[_RoutedLayer, Tensor, Tensor], Call]) -> Provider:
        return lambda: [make(layer, x, chosen) for chosen, _ in routes]

    providers: dict[str, Provider] = {OURS: functools.partial(_ours, layer, routers)}
    providers |= {name: peer(make) for name, make in PEERS.items()}
    providers["marlin-layer"] = lambda: [functools.partial(layer.marlin.layer, each, layer.top_k) for each in routers]
    in_use = sum(len(chosen.unique()) for chosen, _ in routes) / ROUTERS
    moved = int(in_use * sum(map(stored_bytes, layer.experts[0]))) + 2 * x.nbytes
    return Point(x, expected, 6 * indices.numel() * layer.hidden * layer.intermediate, moved, providers, summed)


def op(name: str, model: ModelShape) -> Op:
    assert model.experts is not None
    (count, top_k, intermediate), hidden = model.experts, model.hidden

    def workloads(settings: Settings) -> Iterator[Workload]:
        point = functools.partial(_point, _RoutedLayer(settings, count, top_k, hidden, intermediate))
        label = f"{top_k} of {count} experts of {hidden}x{intermediate}"
        yield Workload(label, point, SLACK * reference.TOLERANCE[settings.dtype])

    return Op(f"a layer of {name}'s experts", "device", workloads, {"cpu": (1, 16, 256), "cuda": (1, 16, 256, 2048)})


OPS = {f"{name.partition('-')[0]}-experts": op(name, model) for name, model in MODELS.items() if model.experts}
