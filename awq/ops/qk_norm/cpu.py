"""The norms over all queries and all keys on the CPU."""

from torch import Tensor

from awq.ops.cpu_structs import CpuQueryKeyNorm
from awq.ops.cpu_support import dtype_number, launcher

_launch = launcher(CpuQueryKeyNorm)


def norm_queries_and_keys(qkv: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, limit: float) -> Tensor:
    y = qkv.new_empty(qkv.shape)
    _launch(
        qkv=qkv,
        query_weight=query_weight,
        key_weight=key_weight,
        y=y,
        tokens=qkv.shape[0],
        query_features=query_weight.numel(),
        key_features=key_weight.numel(),
        dtype=dtype_number(qkv.dtype),
        eps=eps,
        limit=limit,
    )
    return y
