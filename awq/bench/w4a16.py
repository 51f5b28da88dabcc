"""The W4A16 matmul and its peers, all on the same 4-bit weight."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from awq.bench.spec import OURS, SLACK, Call, Op, Point, Provider, Settings, Unavailable, Workload
from awq.bench.timing import copies_past_cache
from awq.errors import InputError
from awq.formats import gemm
from awq.formats.plain import QuantizedWeight
from awq.modules.linear import QuantLinear
from awq.ops.w4a16 import reference

Maker = Callable[[QuantizedWeight, torch.dtype], list[Call]]

GRID_BYTES = 2.5  # a scale and a zero point, as a checkpoint stores them


def _ours(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    layer = QuantLinear(weight)
    return [copy.deepcopy(layer) for _ in _copies(weight, bits=4)]


def _dense(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    """cuBLAS on a GPU, and torch's BLAS on a CPU."""
    layer = nn.Linear(weight.in_features, weight.out_features, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.dequantize(dtype), requires_grad=False)
    return [copy.deepcopy(layer) for _ in _copies(weight, bits=8 * dtype.itemsize)]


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

    return [functools.partial(call, packed.clone(), grids.clone()) for _ in _copies(weight, bits=4)]


def _humming(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    if not weight.q.is_cuda:
        raise Unavailable("needs a GPU")
    try:
        from humming.layer import HummingLayer
    except ImportError:
        raise Unavailable("not installed: pip install humming-kernels") from None
    settings = {"quant_method": "awq", "bits": 4, "group_size": weight.group_size, "zero_point": True}
    tensors = gemm.pack(weight)

    def load() -> Call:
        shape = {"shape_n": weight.out_features, "shape_k": weight.in_features}
        with weight.q.device:
            layer = HummingLayer(**shape, weight_config=dict(settings), torch_dtype=dtype)
        layer.load_from_tensors(tensors)
        layer.transform()
        return layer

    return [load() for _ in _copies(weight, bits=4)]


def _ours_from_checkpoint(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    tensors = gemm.pack(weight)
    return [lambda x: QuantLinear(gemm.unpack(tensors))(x)]


def _copies(weight: QuantizedWeight, bits: int) -> range:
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
        point = functools.partial(_point, weight, settings.dtype, providers)
        yield Workload(f"{inputs}x{outputs}", point, SLACK * reference.TOLERANCE[settings.dtype])


def _point(weight: QuantizedWeight, dtype: torch.dtype, providers: Mapping[str, Provider], tokens: int) -> Point:
    device = weight.q.device
    generator = torch.Generator(device).manual_seed(tokens)
    x = torch.randn(tokens, weight.in_features, generator=generator, device=device).to(dtype)
    weight_bytes = weight.q.numel() // 2 + int(weight.scales.numel() * GRID_BYTES)
    activation_bytes = tokens * (weight.in_features + weight.out_features) * dtype.itemsize
    return Point(
        x, reference.linear(x, weight), 2 * tokens * weight.q.numel(), weight_bytes + activation_bytes, providers
    )


OPS = {
    "w4a16": Op(
        "the matmul",
        "device",
        functools.partial(_workloads, {OURS: _ours, "dense": _dense, "humming": _humming, "torch-int4": _torch_int4}),
        {"cpu": (1, 8, 64, 512), "cuda": (1, 8, 16, 32, 64, 128, 256, 512, 2048)},
    ),
    "w4a16-call": Op(
        "the host's cost of one call of the layer, without CUDA graphs",
        "host",
        functools.partial(_workloads, {OURS: _ours, "dense": _dense}),
        {"cuda": (1, 256)},
    ),
    "w4a16-load": Op(
        "repacking a checkpoint's tensors into a layer, and its first call",
        "wall",
        functools.partial(_workloads, {OURS: _ours_from_checkpoint}),
        {"cpu": (1,), "cuda": (1,)},
    ),
}
