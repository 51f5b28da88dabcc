"""The norms over all queries and all keys on the CPU."""

from torch import Tensor

from awq.ops.cpu_support import dtype_number, launcher

_launch = launcher("norm_queries_and_keys")


def norm_queries_and_keys(qkv: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, limit: float) -> Tensor:
    y = qkv.new_empty(qkv.shape)
    sizes = len(qkv), len(query_weight), len(key_weight)
    _launch((qkv, query_weight, key_weight, y), *sizes, dtype_number(qkv.dtype), eps, limit)
    return y
