"""The functions of AutoAWQ's old CUDA extension, on awq's kernels. They take CPU tensors too.

Weights are repacked at their first use, and again after they change. The kernels choose their own split of the inputs,
so `split_k_iters` has no effect; as before, it never changes what is computed.
"""

import torch
from torch import Tensor

from awq.compat.repacking import can_wait_for, stored_linear
from awq.errors import InputError
from awq.formats import GEMM, GEMV
from awq.ops.norm import rms_norm
from awq.ops.rotary import rotate_and_cache

__all__ = [
    "gemm_forward_cuda",
    "gemmv2_forward_cuda",
    "gemv_forward_cuda",
    "layernorm_forward_cuda",
    "rotary_embedding",
    "rotary_embedding_neox",
]


def gemm_forward_cuda(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, split_k_iters: int) -> Tensor:
    """x [tokens, K] times a weight in the GEMM format: [tokens, N]."""
    return stored_linear(x, GEMM, {"qweight": qweight, "qzeros": qzeros, "scales": scales}, None)


def gemv_forward_cuda(x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int) -> Tensor:
    """x [tokens, K] times a weight in the GEMV format: [tokens, N]."""
    return stored_linear(x, GEMV, {"qweight": qweight, "qzeros": qzeros, "scales": scales}, group_size)


def gemmv2_forward_cuda(
    x: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor, group_size: int, split_k_iters: int
) -> Tensor:
    return gemv_forward_cuda(x, qweight, scales, qzeros, group_size)


@torch.no_grad()
def layernorm_forward_cuda(x: Tensor, gamma: Tensor, out: Tensor, eps: float) -> None:
    """Writes the RMSNorm of x's last axis to `out`."""
    if x.dim() == 0 or out.shape != x.shape:
        raise InputError(f"`x` and `out` must both be [..., features], not {list(x.shape)} and {list(out.shape)}.")
    out.copy_(rms_norm(x.detach().reshape(-1, x.shape[-1]), gamma.detach().float(), eps).view(x.shape))


@torch.no_grad()
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> None:
    """Rotates `query` and `key` in place. Each holds whole heads for each of `positions`, in any shape.

    A row of `cos_sin_cache` is a position's cosines, then its sines. With `is_neox` the halves of a head turn
    together; without, neighbours do.
    """
    positions, tokens = positions.flatten(), positions.numel()
    if tokens == 0:
        return
    if head_size < 1 or any(each.numel() % (tokens * head_size) or not each.numel() for each in (query, key)):
        shapes = f"{list(query.shape)} and {list(key.shape)}"
        raise InputError(f"`query` and `key` must hold heads of {head_size} for {tokens} positions, and are {shapes}.")
    if can_wait_for(positions) and ((positions < 0) | (positions >= len(cos_sin_cache))).any():
        raise InputError(f"A position lies outside the {len(cos_sin_cache)} rows of `cos_sin_cache`. Make it longer.")

    # The kernel takes values too, and writes its keys to a cache: here one with a slot for each token.
    queries, keys = query.reshape(tokens, -1), key.reshape(tokens, -1)
    qkv, slots = torch.cat([queries, keys, keys], dim=1), torch.arange(tokens, dtype=torch.int32, device=query.device)
    new_keys, values = qkv.new_empty(2, tokens, keys.shape[1] // head_size, head_size)
    new_queries = rotate_and_cache(qkv, slots, slots, cos_sin_cache[positions].float(), new_keys, values, not is_neox)
    query.copy_(new_queries.view(query.shape))
    key.copy_(new_keys.view(key.shape))


def rotary_embedding_neox(positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor) -> None:
    rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox=True)
