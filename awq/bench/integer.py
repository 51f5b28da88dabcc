"""The W4A8 and W4A4 matmuls, and their transforms alone. The peers do the same work with no transform."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from awq.bench import w4a16
from awq.bench.elementwise import on_own_copies
from awq.bench.spec import OURS, SLACK, Call, Op, Point, Settings, Workload, random_tokens
from awq.errors import InputError
from awq.formats.plain import FACTOR_DTYPE, QuantizedWeight, Transform, apply_factors
from awq.ops import kronecker
from awq.ops.hadamard import hadamard, matrices
from awq.ops.integer import reference
from awq.ops.kronecker import cuda
from awq.ops.w4a16.reference import TOLERANCE
from awq.quant.packing import pack_rows, words_for

MIDDLE_CODE = 8  # as every zero point, since Humming's per-channel weights are symmetric
CLIP = 1.0
ROUNDING_TOLERANCE = 0.03  # rounding normal values to 8 bits costs a third of this
INTEGER_SPEEDUP = {"cuda": 2, "cpu": 4}  # of 8-bit products over those that the roofline was measured with


def rotation(features: int, bits: int, device: torch.device) -> Transform:
    if (factors := matrices.rotation_factors(features)) is None:
        raise InputError(f"No transform takes {features} inputs. Pass another --shape.")
    left, right = (factor.to(device, FACTOR_DTYPE) for factor in factors)
    return Transform(left, right, CLIP, bits)


def _humming(weight: QuantizedWeight, dtype: torch.dtype) -> list[Call]:
    tensors = {"weight": pack_rows(weight.q, words_for(weight.in_features)), "weight_scale": weight.scales.to(dtype)}
    settings = {"weight_config": {"dtype": "uint4"}, "input_config": {"dtype": "int8"}}
    return [w4a16.humming_layer(weight, tensors, dtype, **settings) for _ in w4a16.copies(weight, bits=4)]


def _matmuls(bits: int, settings: Settings) -> Iterator[Workload]:
    transforms = [rotation(inputs, bits, settings.device) for inputs, _ in settings.shapes]
    for (inputs, outputs), transform in zip(settings.shapes, transforms, strict=True):
        weight = QuantizedWeight.random(outputs, inputs, inputs, settings.device)
        weight.zeros.fill_(MIDDLE_CODE)
        makers = {
            OURS: (w4a16.layers, dataclasses.replace(weight, transform=transform)),
            "w4a16": (w4a16.layers, weight),
            "dense": (w4a16.dense, weight),
            "humming": (_humming, weight),
        }
        providers = {
            name: functools.cache(functools.partial(make, own, settings.dtype)) for name, (make, own) in makers.items()
        }
        plain = functools.partial(w4a16.point, weight, settings.dtype, providers)
        yield Workload(f"{inputs}x{outputs}", functools.partial(_matmul, plain, weight, transform), ROUNDING_TOLERANCE)


def _matmul(plain: Callable[[int], Point], weight: QuantizedWeight, transform: Transform, tokens: int) -> Point:
    point, factors = plain(tokens), kronecker.pack(transform.left, transform.right)
    rounded = kronecker.quantize(point.x, factors, len(transform.right), CLIP, transform.bits)
    return dataclasses.replace(
        point,
        expected=reference.multiply(rounded, weight),
        expected_of_peers=point.expected,
        flops=point.flops // INTEGER_SPEEDUP[point.x.device.type],
    )


def _hadamard(x: Tensor) -> Point:
    y = hadamard(x)  # which refuses a size that has no matrix
    factors = (factor.to(x.device) for factor in matrices.hadamard_factors(x.shape[1]) or ())
    expected = apply_factors(x.float(), *factors) / x.shape[1] ** 0.5
    return Point(x, expected, 0, x.nbytes + y.nbytes, on_own_copies(x, {OURS: hadamard, "copy": torch.clone}))


def _kronecker(x: Tensor) -> Point:
    transform = rotation(x.shape[1], 8, x.device)
    arguments = (kronecker.pack(transform.left, transform.right), len(transform.right), CLIP, transform.bits)

    def ours(x: Tensor) -> Any:
        return cuda.packed_tokens(x, *arguments, nibbles=False) if x.is_cuda else kronecker.quantize(x, *arguments)

    def comparable(result: Any) -> Tensor:
        result = result.unpack() if isinstance(result, cuda.PackedTokens) else result
        return result.dequantize() if isinstance(result, kronecker.Tokens) else result

    expected = apply_factors(x.float(), transform.left, transform.right)
    return Point(x, expected, 0, x.nbytes + x.numel(), on_own_copies(x, {OURS: ours, "copy": torch.clone}), comparable)


def _beside_a_copy(make: Callable[[Tensor], Point], rounds: bool, settings: Settings) -> Iterator[Workload]:
    def point(features: int, tokens: int) -> Point:
        x = random_tokens(tokens, features, settings.dtype, settings.device)
        return dataclasses.replace(make(x), expected_of_peers=x.float())

    tolerance = ROUNDING_TOLERANCE if rounds else SLACK * TOLERANCE[settings.dtype]
    for features in dict.fromkeys(inputs for inputs, _ in settings.shapes):
        yield Workload(f"{features} features", functools.partial(point, features), tolerance)


_MATMUL_TOKENS: dict[str, tuple[int, ...]] = {"cpu": (1, 8, 64, 512), "cuda": (1, 16, 64, 128, 256, 512, 2048)}
_TRANSFORM_TOKENS: dict[str, tuple[int, ...]] = {"cpu": (1, 512), "cuda": (1, 2048)}
_OPS = {
    "w4a8": ("the matmul with 8-bit tokens", functools.partial(_matmuls, 8), _MATMUL_TOKENS),
    "w4a4": ("the matmul with 4-bit tokens", functools.partial(_matmuls, 4), _MATMUL_TOKENS),
    "hadamard": ("the Hadamard transform", functools.partial(_beside_a_copy, _hadamard, False), _TRANSFORM_TOKENS),
    "kronecker": ("a transform with rounding", functools.partial(_beside_a_copy, _kronecker, True), _TRANSFORM_TOKENS),
}
OPS = {name: Op(purpose, "device", workloads, tokens) for name, (purpose, workloads, tokens) in _OPS.items()}
