"""Runs every plan of the CUDA matmul on one case. As a script, it is what compute-sanitizer is pointed at."""

import sys

import torch
from support.matmuls import exact_case, is_rounded

from awq.ops import cuda_support
from awq.ops.w4a16 import cuda, reference


def gpu():
    return torch.device("cuda", torch.cuda.current_device())


def gpu_dtypes():
    return (torch.float16,) if cuda_support.device_code(gpu()) == "75" else cuda.DTYPES


def check_plans(tokens, outputs, inputs, group_size, dtype, wanted=lambda name: True):
    """Returns the names of the plans that ran."""
    x, weight, bias = exact_case(tokens, outputs, inputs, group_size, dtype, gpu())
    expected, packed = reference.linear(x, weight, bias), cuda.pack(weight)
    plans = [(cuda.FASTEST, "fastest"), *enumerate(cuda.plans(gpu(), tokens, outputs, inputs, group_size))]
    plans = [(plan, name) for plan, name in plans if wanted(name)]
    for plan, name in plans:
        torch.full_like(expected, torch.nan, dtype=dtype)  # freed at once, so the output gets this memory
        y = cuda.kernel(gpu(), dtype, outputs, inputs, group_size, plan)(x, packed, bias)
        assert is_rounded(y, expected), f"{name}: {tokens} x {inputs} x {outputs}, group {group_size}, {dtype}"
    return [name for _, name in plans]


def main():
    """Each kernel with ragged edges: alone, in clusters, wrapping its ring, and working through several patches."""
    half, last = torch.float16, gpu_dtypes()[-1]
    ran = check_plans(5, 72, 1696, 32, half, lambda name: " of 1," in name or " of 3," in name or "decode" in name)
    ran += check_plans(13, 40, 8256, 64, last, lambda name: name.startswith(("decode", "wgmma 64x32, 1 clusters of 1")))
    ran += check_plans(129, 17288, 136, 136, last, lambda name: "staged" in name and "x128" in name)
    sys.stdout.write(f"{len(ran)} plans ran\n")


if __name__ == "__main__":
    main()
