import torch
from torch import Tensor
from torch.nn import functional

from awq.ops.activation.reference import KINDS
from awq.ops.cuda_support import aligned, launch
from awq.ops.w4a16.cuda import tile_group

FEW_LOGITS = 4096  # up to here, our own matmul for the router is done sooner than cuBLAS's


def route(x: Tensor, router: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    tokens, experts, is_bfloat16 = len(x), len(router), x.dtype is torch.bfloat16
    if tokens * experts <= FEW_LOGITS:
        logits = x.new_empty(tokens, experts)
        launch("router_logits", aligned(x), aligned(router), logits, tokens, *router.shape, is_bfloat16)
    else:
        with torch.autocast("cuda", enabled=False):
            logits = functional.linear(x, router)
    indices, weights = (x.new_empty(tokens, top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    launch("choose_experts", logits, indices, weights, tokens, experts, top_k, normalize, is_bfloat16)
    return indices, weights


def quantized_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    intermediate: int,
    gate_up_group: int,
    down_group: int,
    activation: str,
) -> Tensor:
    slots, hidden = indices.numel(), x.shape[1]
    y = x.new_empty(x.shape)
    scratch = x.new_empty(slots, hidden), x.new_empty(slots, intermediate), indices.new_empty(5 * slots + 4)
    groups = tile_group(hidden, gate_up_group), tile_group(intermediate, down_group)
    sizes = (*indices.shape, len(down), hidden, intermediate, *groups)
    settings = KINDS.index(activation), x.dtype is torch.bfloat16
    launch("quantized_experts", aligned(x), indices, weights, gate_up, down, y, *scratch, *sizes, *settings)
    return y
