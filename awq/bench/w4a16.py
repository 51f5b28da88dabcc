"""The W4A16 matmul and its peers, all on the same quantized weight."""

import copy
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from awq.bench import vllm_kernels
from awq.bench.spec import OURS, SLACK, Call, Op, Point, Provider, Settings, Unavailable, Workload, random_tokens
from awq.bench.timing import copies_past_cache
from awq.errors import InputError
from awq.formats import output_format
from awq.formats.plain import QuantizedWeight
from awq.modules.quant_linear import QuantLinear
from awq.ops.w4a16 import reference
from awq.quant.spec import Recipe

Maker = Callable[[QuantizedWeight, torch.dtype], list[Call]]


def layers(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    layer = QuantLinear(weight)
    return [copy.deepcopy(layer) for _ in copies(weight, weight.bits)]


def dense(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    """cuBLAS on a GPU, and torch's BLAS on a CPU."""
    layer = nn.Linear(weight.in_features, weight.out_features, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.dequantize(dtype), requires_grad=False)
    return [copy.deepcopy(layer) for _ in copies(weight, bits=8 * dtype.itemsize)]


def _torch_int4(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    if weight.bits != 4:
        raise Unavailable("takes 4 bits only")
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

    return [functools.partial(call, packed.clone(), grids.clone()) for _ in copies(weight, weight.bits)]


def humming_layer(like: QuantizedWeight, tensors: dict[str, Tensor], dtype: torch.dtype, **settings: Any) -> Call:
    """From `checkpoint_tensors`, unless `settings` of HummingLayer say otherwise."""
    if not like.q.is_cuda:
        raise Unavailable("needs a GPU")
    try:
        from humming.layer import HummingLayer
    except ImportError:
        raise Unavailable("not installed: pip install humming-kernels") from None
    config = output_format(like.spec).write_config(Recipe(like.spec))
    if groups := config.get("config_groups"):
        config = {
            "quant_method": config["quant_method"],
            "format": config["format"],
            **next(iter(groups.values()))["weights"],
        }
    settings.setdefault("weight_config", config)
    with like.q.device:
        layer = HummingLayer(like.out_features, like.in_features, torch_dtype=dtype, **settings)
    layer.load_from_tensors(tensors)
    layer.transform()
    return layer


def humming_choice(layer: Any, kind: str, tokens: int) -> tuple[dict[str, str], int]:
    """The arguments for Humming's own choice of kernel, and that kernel's tokens a block. It then compiles no other."""
    from humming.tune import get_heuristics_config

    choice = get_heuristics_config(layer.humming_config, shape_m=tokens, gemm_type=kind)
    arguments = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(choice)}
    return arguments, choice["block_shape"][0]


def checkpoint_tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    return output_format(weight.spec).pack(weight)


def stored_bytes(weight: QuantizedWeight) -> int:
    return weight.spec.nbytes(weight.shape)


def _humming(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    tensors = checkpoint_tensors(weight)
    each = [humming_layer(weight, tensors, dtype) for _ in copies(weight, weight.bits)]
    choice = functools.cache(lambda tokens: humming_choice(each[0], "dense", tokens)[0])

    def call(layer: Any, x: Tensor) -> Tensor:
        return layer(x, **choice(len(x)))

    return [functools.partial(call, layer) for layer in each]


def _marlin(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    operands = vllm_kernels.marlin_operands(weight, dtype)
    return [vllm_kernels.marlin(weight, copy.deepcopy(operands)) for _ in copies(weight, weight.bits)]


def _machete(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    operands = vllm_kernels.machete_operands(weight, dtype)
    return [vllm_kernels.machete(weight, copy.deepcopy(operands)) for _ in copies(weight, weight.bits)]


def _ours_from_checkpoint(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    tensors = checkpoint_tensors(weight)
    return [lambda x: QuantLinear(output_format(weight.spec).unpack(tensors, weight.spec))(x)]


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
        weight = QuantizedWeight.random(outputs, inputs, group_size, settings.device, bits=settings.bits)
        providers = {
            name: functools.cache(functools.partial(make, weight, settings.dtype)) for name, make in makers.items()
        }
        points = functools.partial(point, weight, settings.dtype, providers)
        yield Workload(f"{inputs}x{outputs}", points, SLACK * reference.TOLERANCE[settings.dtype])


def point(weight: QuantizedWeight, dtype: torch.dtype, providers: Mapping[str, Provider], tokens: int) -> Point:
    x = random_tokens(tokens, weight.in_features, dtype, weight.q.device)
    moved = stored_bytes(weight) + tokens * (weight.in_features + weight.out_features) * dtype.itemsize
    return Point(x, reference.linear(x, weight), 2 * tokens * weight.q.numel(), moved, providers)


PEERS = {"dense": dense, "marlin": _marlin, "machete": _machete, "humming": _humming, "torch-int4": _torch_int4}
OPS = {
    "w4a16": Op(
        "the matmul",
        "device",
        functools.partial(_workloads, {OURS: layers} | PEERS),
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
