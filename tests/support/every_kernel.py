"""What compute-sanitizer is pointed at: each CUDA kernel, on small cases with ragged edges."""

import sys

import torch
from support import step_cases
from support.every_plan import check_plans, gpu, gpu_dtypes


def main():
    half, last = torch.float16, gpu_dtypes()[-1]
    # Alone and in clusters; wrapping the ring; working through several patches.
    check_plans(5, 72, 1696, 32, half, lambda name: " of 1," in name or " of 3," in name or "decode" in name)
    check_plans(13, 40, 8256, 64, last, lambda name: name.startswith(("decode", "wgmma 64x32, 1 clusters of 1")))
    check_plans(129, 17288, 136, 136, last, lambda name: "staged" in name and "x128" in name)

    for features in (584, 4104):
        step_cases.check_norm(2, features, half, gpu())
    step_cases.check_activation(2, 1032, "silu", half, gpu())
    for head_size in (40, 128, 136):
        step_cases.check_rotary(head_size, 30, False, True, half, gpu())
        for lengths in ([(70, 300), (1, 2)], [(1, 450)], [(1, 450)] + [(1, 1)] * 70):
            step_cases.check_attention(step_cases.attention_case(lengths, 3, 1, head_size, half, gpu()))
    sys.stdout.write("all ran\n")


if __name__ == "__main__":
    main()
