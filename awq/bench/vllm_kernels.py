"""vLLM's Marlin and Machete as peers, called as its layers call them."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from awq.bench.spec import Call, Unavailable
from awq.formats.plain import QuantizedWeight
from awq.quant.packing import pack_rows, words_for

BITS = 4
EXPERT_BLOCKS = (8, 16, 32, 48, 64)  # tokens; vLLM takes the first that the mean expert fills to less than FULLEST
FULLEST = 0.9
EXPERT_BLOCKS_PER_SM = 4

Operands = Sequence[Tensor]  # codes, scales and zero points, in a kernel's layout


def marlin_operands(weight: QuantizedWeight, dtype: torch.dtype) -> Operands:
    ops, utils, codes = _ops(weight), _marlin_utils(), _codes(weight)
    outputs, inputs = weight.shape
    return (
        ops.gptq_marlin_repack(codes.T.contiguous(), codes.new_empty(0), inputs, outputs, BITS),
        utils.marlin_permute_scales(weight.scales.T.to(dtype).contiguous(), inputs, outputs, weight.group_size),
        utils.marlin_zero_points(weight.zeros.T.int().contiguous(), weight.zeros.shape[1], outputs, BITS),
    )


def marlin(weight: QuantizedWeight, operands: Operands) -> Call:
    utils, unordered = _marlin_utils(), operands[0].new_empty(0)
    rest = unordered, unordered, utils.marlin_make_workspace_new(weight.q.device), _code_type(), *weight.shape
    return lambda x: utils.apply_gptq_marlin_linear(x, *operands, *rest, is_k_full=True)


def machete_operands(weight: QuantizedWeight, dtype: torch.dtype) -> Operands:
    ops, scales = _ops(weight), weight.scales.T.to(dtype).contiguous()
    if torch.cuda.get_device_capability(weight.q.device) != (9, 0):
        raise Unavailable("needs Hopper")
    codes = ops.machete_prepack_B(_codes(weight).T, a_type=dtype, b_type=_code_type(), group_scales_type=dtype)
    return codes, scales, (-scales * weight.zeros.T).contiguous()


def machete(weight: QuantizedWeight, operands: Operands) -> Call:
    (codes, scales, zeros), matmul = operands, _ops(weight).machete_mm
    groups = {"b_group_scales": scales, "b_group_zeros": zeros, "b_group_size": weight.group_size}
    return functools.partial(matmul, b_q=codes, b_type=_code_type(), **groups)


class MarlinExperts:
    """Each expert is its gate above its up, and its down."""

    def __init__(self, experts: Sequence[tuple[QuantizedWeight, QuantizedWeight]], dtype: torch.dtype) -> None:
        self._ops, self._count, self._shapes = _ops(experts[0][0]), len(experts), [each.shape for each in experts[0]]
        self._operands = [
            [torch.stack(parts) for parts in zip(*(marlin_operands(each, dtype) for each in weights), strict=True)]
            for weights in zip(*experts, strict=True)
        ]
        self._moe = importlib.import_module("vllm.model_executor.layers.fused_moe.experts.marlin_moe")
        self._routing = importlib.import_module("vllm.model_executor.layers.fused_moe.router.fused_topk_router")
        self._workspace = _marlin_utils().marlin_make_workspace_new(experts[0][0].q.device, EXPERT_BLOCKS_PER_SM)

    def layer(self, router: Tensor, top_k: int, x: Tensor) -> Tensor:
        """All of it, from the router on."""
        weights, indices, _ = self._routing.fused_topk(x, functional.linear(x, router), top_k, True)
        codes, scales, zeros = zip(*self._operands, strict=True)
        rest = {"w1_zeros": zeros[0], "w2_zeros": zeros[1], "workspace": self._workspace}
        return self._moe.fused_marlin_moe(x, *codes, None, None, *scales, weights, indices, _code_type().id, **rest)

    def matmuls(self, indices: Tensor) -> list[Call]:
        """Gate and up, and down, for one routing. Each gives a row for each slot."""
        slots, unused_weights = indices.numel(), indices.float()
        block = next((size for size in EXPERT_BLOCKS if slots < FULLEST * size * self._count), EXPERT_BLOCKS[-1])
        order = self._moe.moe_align_block_size(indices, block, self._count, None, ignore_invalid_experts=True)

        def matmul(index: int, x: Tensor) -> Tensor:
            (codes, scales, zeros), (outputs, inputs) = self._operands[index], self._shapes[index]
            return self._ops.moe_wna16_marlin_gemm(
                *(x, x.new_empty(slots, outputs), codes, None, scales, None, None, zeros, None, None),
                *(self._workspace, *order, unused_weights, block, slots // len(x), False, _code_type()),
                *(len(x), outputs, inputs),
                is_k_full=True,
                use_atomic_add=False,
                use_fp32_reduce=True,
                is_zp_float=False,
            )

        return [functools.partial(matmul, index) for index in range(2)]


def _ops(weight: QuantizedWeight) -> Any:
    if not weight.q.is_cuda:
        raise Unavailable("needs a GPU")
    if weight.bits != BITS:
        raise Unavailable(f"takes {BITS} bits only")
    try:
        return importlib.import_module("vllm._custom_ops")
    except ImportError:
        raise Unavailable("not installed: pip install vllm") from None


def _marlin_utils() -> Any:
    return importlib.import_module("vllm.model_executor.layers.quantization.utils.marlin_utils")


def _code_type() -> Any:
    return importlib.import_module("vllm.scalar_type").scalar_types.uint4


def _codes(weight: QuantizedWeight) -> Tensor:
    """int32 [outputs, inputs / 8]."""
    return pack_rows(weight.q, words_for(weight.in_features))
