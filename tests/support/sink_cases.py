"""Attention with sinks, over a plain cache or a quantized one, against its reference in fp32."""

import torch
from support import kv_cases, step_cases

from awq.ops import attention, kv


def check_sinks(lengths, group, key_heads, head_size, bits, dtype, device, window=0):
    """The sinks go from one that takes no weight to one that takes most, and the first head's takes all."""
    sizes = lengths, group * key_heads, key_heads, head_size
    if bits:
        op, cases, case = kv.quantized_attention, kv_cases, kv_cases.quantized_case(*sizes, bits, dtype, device)
    else:
        op, cases, case = attention.cached_attention, step_cases, step_cases.attention_case(*sizes, dtype, device)
    sinks = torch.linspace(1, 6, group * key_heads, device=device)
    sinks[:2] = torch.tensor([1e4, -torch.inf])
    (q, *rest), pages = step_cases.paged(case)
    rest += [True, window, head_size**-0.5, 0.0, pages, sinks]
    step_cases.assert_near(op(q, *rest), cases.reference_attention(q.float(), *rest), dtype)
