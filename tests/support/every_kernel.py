"""What compute-sanitizer is pointed at: each CUDA kernel, on small cases with ragged edges."""

import sys

import torch
from support import experts, fused_cases, integer_cases, kv_cases, sampling_cases, step_cases
from support.every_plan import check_plans, gpu, gpu_dtypes
from support.expert_kinds import Mixture
from support.sink_cases import check_sinks

from awq.formats.plain import QuantizedWeight
from awq.ops import cuda_support, kronecker, w4a16
from awq.ops.embedding import gather


def tile_of(name):
    """The family, rows and tokens of a plan."""
    return tuple(name.partition(",")[0].replace("x", " ").split())


def one_of_each(kind_of):
    seen = set()
    return lambda name: not (kind_of(name) in seen or seen.add(kind_of(name)))


def main():
    half, last = torch.float16, gpu_dtypes()[-1]
    # Alone, sharing and in clusters; wrapping the pipeline; working through several CTA tiles.
    check_plans(
        5, 72, 1696, 32, half, one_of_each(lambda name: (*tile_of(name), " 0 sharers" in name, " of 1," in name))
    )
    check_plans(3, 34000, 640, 128, last, one_of_each(lambda name: (name.split()[0], " 0 sharers" in name)))
    check_plans(13, 40, 8256, 64, last, lambda name: name.startswith(("decode", "wgmma 64x32, 1 clusters of 1")))
    check_plans(129, 17288, 136, 136, last, lambda name: "staged" in name and "x128" in name)
    check_plans(300, 136, 640, 128, half, lambda name: "x256" in name)
    for bits in (3, 8):
        check_plans(9, 40, 416, 32, last, one_of_each(lambda name: tile_of(name)[::2]), bits)
        gather(
            torch.tensor([39, 40, -1], device=gpu()),
            w4a16.pack(QuantizedWeight.random(40, 96, 32, gpu(), 0, bits)),
            last,
        )

    if cuda_support.device_code(gpu()) == "90a":
        for tokens in (3, 13):
            fused_cases.check_gate(tokens, 192, 1088, 64, 4, True, "silu", half)
            fused_cases.check_norm(tokens, 192, 1088, 64, 4, True, half)

    integer_cases.check_transform(kronecker.transform, 2500, 17, 16, half, gpu())  # with a second stage
    integer_cases.check_rounding(kronecker.quantize, 420, 70, 64, 8, half, gpu())  # the same, with idle warps
    for bits in (8, 4):
        integer_cases.check_gpu_plans(131, 264, 19, 64, bits, last, gpu())
    integer_cases.check_gpu_plans(300, 17288, 5, 32, 8, half, gpu())

    for features in (584, 4104):
        step_cases.check_norm(2, features, half, gpu())
    step_cases.check_activation(2, 1032, "silu", half, gpu())
    for head_size in (40, 128, 136):
        step_cases.check_rotary(head_size, 30, False, True, half, gpu())
        for lengths in ([(70, 300), (1, 2)], [(1, 450)], [(1, 450)] + [(1, 1)] * 70):
            step_cases.check_attention(step_cases.attention_case(lengths, 3, 1, head_size, half, gpu()))
    for bits, head_size in ((4, 96), (4, 64), (8, 64)):
        kv_cases.check_append(kv_cases.append_case(3, 2, 1, head_size, half, gpu()), bits)
        for lengths in ([(70, 300), (1, 2)], [(1, 900)]):
            kv_cases.check_attention(kv_cases.quantized_case(lengths, 3, 1, head_size, bits, half, gpu()))
    for bits in (None, 4):
        for lengths in ([(70, 300), (1, 2)], [(1, 900)]):
            check_sinks(lengths, 3, 1, 64, bits, half, gpu())

    sampling_cases.check_random_rows(24, 2500, half, gpu())

    experts.check_route(3, 136, 40, 3, True, last, gpu())
    layer = experts.Layer(4, 160, 96, 32, gpu())
    for tokens in (1, 7, 50, 200, 450):  # one for each kernel
        x, indices, weights = layer.inputs(tokens, 2, last)
        indices[0, 0] = layer.count
        layer.check(x, indices, weights)
        for activation in ("clamped_swiglu", "relu2"):
            Mixture(activation, True, 4, 160, 96, 32, gpu()).check(tokens, 2, last)
    sys.stdout.write("all ran\n")


if __name__ == "__main__":
    main()
