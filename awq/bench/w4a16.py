"""The W4A16 matmul and its peers, all on the same 4-bit weight."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from awq.bench.spec import OURS, SLACK, Call, Op, Point, Provider, Settings, Unavailable, Workload, random_tokens
from awq.bench.timing import copies_past_cache
from awq.errors import InputError
from awq.formats import GEMM
from awq.formats.plain import QuantizedWeight
from awq.modules.quant_linear import QuantLinear
from awq.ops.w4a16 import reference

Maker = Callable[[QuantizedWeight, torch.dtype], list[Call]]

GRID_BYTES = 2.5  # a scale and a zero point, as a checkpoint stores them


def layers(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    layer = QuantLinear(weight)
    return [copy.deepcopy(layer) for _ in copies(weight, bits=4)]


def dense(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    """cuBLAS on a GPU, and torch's BLAS on a CPU."""
    layer = nn.Linear(weight.in_features, weight.out_features, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.dequantize(dtype), requires_grad=False)
    return [copy.deepcopy(layer) for _ in copies(weight, bits=8 * dtype.itemsize)]


def _torch_int4(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    middle_code, inner_tiles = 8, 8  # torch computes (q - 8) * scale + offset
    scales = weight.scales.float()
    grids = torch.stack([scales.T, ((middle_code - weight.zeros.float()) * scales).T], dim=-1).to(dtype).contiguous()
    if not weight.q.is_cuda:
        matmul = torch.ops.aten._weight_int4pack_mm_for_cpu
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight.q.int(), inner_tiles)
    elif dtype == torch.bfloat16:
        matmul = torch.ops.aten._weight_int4pack_mm
        packed = torch.ops.aten._convert_weight_to_int4pack(weight.q[:, 0::2] << 4 | weight.q[:, 1::2], inner_tiles)
    else:
        raise Unavailable("takes bf16 only")

    def call(packed: Tensor, grids: Tensor, x: Tensor) -> Tensor:
        return matmul(x, packed, weight.group_size, grids)

    return [functools.partial(call, packed.clone(), grids.clone()) for _ in copies(weight, bits=4)]


def humming_layer(like: QuantizedWeight, tensors: dict[str, Tensor], dtype: torch.dtype, **settings: Any) -> Call:
    """From AWQ GEMM tensors, unless `settings` of HummingLayer say otherwise."""
    if not like.q.is_cuda:
        raise Unavailable("needs a GPU")
    try:
        from humming.layer import HummingLayer
    except ImportError:
        raise Unavailable("not installed: pip install humming-kernels") from None
    settings.setdefault(
        "weight_config", {"quant_method": "awq", "bits": 4, "group_size": like.group_size, "zero_point": True}
    )
    with like.q.device:
        layer = HummingLayer(like.out_features, like.in_features, torch_dtype=dtype, **settings)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def stored_bytes(weight: QuantizedWeight) -> int:
    return weight.q.numel() // 2 + int(weight.scales.numel() * GRID_BYTES)


def _humming(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    tensors = GEMM.pack(weight)
    return [humming_layer(weight, tensors, dtype) for _ in copies(weight, bits=4)]


def _ours_from_checkpoint(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    tensors = GEMM.pack(weight)
    return [lambda x: QuantLinear(GEMM.unpack(tensors, weight.spec))(x)]


def copies(weight: QuantizedWeight, bits: int) -> range:
    return range(copies_past_cache(max(1, weight.q.numel() * bits // 8), weight.q.device))


def _workloads(makers: Mapping[str, Maker], settings: Settings) -> Iterator[Workload]:
    for inputs, _ in settings.shapes:
        if settings.group_size > 0 and inputs % settings.group_size:
            raise InputError(
                f"Groups of {settings.group_size} don't divide {inputs} inputs. Pass another --group-size."
            )
    for inputs, outputs in settings.shapes:
        group_size = settings.group_size if settings.group_size > 0 else inputs
        weight = QuantizedWeight.random(outputs, inputs, group_size, settings.device)
        providers = {
            name: functools.cache(functools.partial(make, weight, settings.dtype)) for name, make in makers.items()
        }
        points = functools.partial(point, weight, settings.dtype, providers)
        yield Workload(f"{inputs}x{outputs}", points, SLACK * reference.TOLERANCE[settings.dtype])


def point(weight: QuantizedWeight, dtype: torch.dtype, providers: Mapping[str, Provider], tokens: int) -> Point:
    x = random_tokens(tokens, weight.in_features, dtype, weight.q.device)
    moved = stored_bytes(weight) + tokens * (weight.in_features + weight.out_features) * dtype.itemsize
    return Point(x, reference.linear(x, weight), 2 * tokens * weight.q.numel(), moved, providers)


OPS = {
    "w4a16": Op(
        "the matmul",
        "device",
        functools.partial(_workloads, {OURS: layers, "dense": dense, "humming": _humming, "torch-int4": _torch_int4}),
        {"cpu": (1, 8, 64, 512), "cuda": (1, 8, 16, 32, 64, 128, 256, 512, 2048)},
    ),
    "w4a16-call": Op(
        "the host's cost of one call of the layer, without CUDA graphs",
        "host",
        functools.partial(_workloads, {OURS: layers, "dense": dense}),
        {"cuda": (1, 256)},
    ),
    "w4a16-load": Op(
        "repacking a checkpoint's tensors into a layer, and its first call",
        "wall",
        functools.partial(_workloads, {OURS: _ours_from_checkpoint}),
        {"cpu": (1,), "cuda": (1,)},
    ),
}
