"""The norms over all queries and all keys on a GPU: RMSNorm's kernel twice, whose launches a graph makes cheap."""

import functools

from awq.ops.norm.cuda import rms_norm
from awq.ops.qk_norm import reference

norm_queries_and_keys = functools.partial(reference.norm_queries_and_keys, norm=rms_norm)
