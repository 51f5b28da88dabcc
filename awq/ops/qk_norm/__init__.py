"""OLMoE's step between the q/k/v matmul and the rotation: norms that span all heads, and a clip."""

import torch
from torch import Tensor

from awq.errors import InputError
from awq.ops.dispatch import check_floats, check_tensor, register, run_kernel
from awq.ops.qk_norm import reference


def norm_queries_and_keys(qkv: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, limit: float) -> Tensor:
    """One RMSNorm over each token's queries, and one over its keys, with fp32 weights.

    `qkv` is [tokens, queries then keys then values]. Unless `limit` is 0, all three are then clipped to it.
    """
    return _norm_queries_and_keys(qkv, query_weight, key_weight, eps, limit)


def _run(qkv: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, limit: float) -> Tensor:
    check_floats("qkv", qkv, "tokens, features")
    queries, keys = query_weight.numel(), key_weight.numel()
    check_tensor("query_weight", query_weight, [queries or 1], torch.float32, qkv.device)
    check_tensor("key_weight", key_weight, [keys or 1], torch.float32, qkv.device)
    if qkv.shape[1] != queries + 2 * keys:
        raise InputError(f"{qkv.shape[1]} features aren't {queries} for the queries and twice {keys}.")
    if not limit >= 0:
        raise InputError(f"`limit` is a magnitude, or 0 for none, not {limit}.")
    if len(qkv) == 0:
        return _fake(qkv)
    tensors = (tensor.contiguous() for tensor in (qkv, query_weight, key_weight))
    return run_kernel(reference.norm_queries_and_keys, *tensors, eps, limit)


def _fake(qkv: Tensor, *_: object) -> Tensor:
    return qkv.new_empty(qkv.shape)


_norm_queries_and_keys = register(
    "norm_queries_and_keys",
    "(Tensor qkv, Tensor query_weight, Tensor key_weight, float eps, float limit) -> Tensor",
    _run,
    _fake,
)
