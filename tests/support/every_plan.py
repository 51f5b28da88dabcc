"""Runs every plan of the CUDA matmul on one case."""

import torch
from support.matmuls import exact_case, is_rounded

from awq.ops import cuda_support
from awq.ops.w4a16 import cuda, reference


def gpu():
    return torch.device("cuda", torch.cuda.current_device())


def gpu_dtypes():
    return cuda_support.dtypes(gpu())


def check_plans(tokens, outputs, inputs, group_size, dtype, wanted=lambda name: True, bits=4):
    """Returns the names of the plans that ran."""
    x, weight, bias = exact_case(tokens, outputs, inputs, group_size, dtype, gpu(), bits)
    expected, packed = reference.linear(x, weight, bias), cuda.pack(weight)
    plans = [(cuda.FASTEST, "fastest"), *enumerate(cuda.plans(gpu(), tokens, weight.spec, weight.shape))]
    plans = [(plan, name) for plan, name in plans if wanted(name)]
    for plan, name in plans:
        torch.full_like(expected, torch.nan, dtype=dtype)  # freed at once, so the output gets this memory
        y = cuda.kernel(gpu(), dtype, weight.spec, weight.shape, plan)(x, packed, bias)
        case = f"{tokens} x {inputs} x {outputs}, {bits} bits, group {group_size}, {dtype}"
        assert is_rounded(y, expected), f"{name}: {case}"
    return [name for _, name in plans]
