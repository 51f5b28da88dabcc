"""The norms over all queries and all keys in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from awq.ops.norm.reference import rms_norm


def norm_queries_and_keys(
    qkv: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    limit: float,
    norm: Callable[[Tensor, None, Tensor, float], Tensor] = rms_norm,
) -> Tensor:
    q, k, v = qkv.split([len(query_weight), len(key_weight), len(key_weight)], dim=1)
    y = torch.cat([norm(q.contiguous(), None, query_weight, eps), norm(k.contiguous(), None, key_weight, eps), v], 1)
    return y.clamp_(-limit, limit) if limit else y
