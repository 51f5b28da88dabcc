"""On a GPU it is the plain norm's kernel, twice: a graph makes the few launches cheap."""

import functools

from awq.ops.norm.cuda import rms_norm
from awq.ops.qk_norm import reference

norm_queries_and_keys = functools.partial(reference.norm_queries_and_keys, norm=rms_norm)
