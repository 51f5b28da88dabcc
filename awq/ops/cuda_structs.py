"""The CUDA kernels' arguments: the structs of awq_cuda's headers, which say what their fields hold."""

from typing import NamedTuple

from torch import Tensor

from awq.ops.structs import Address, Float32, Int32, Int64


class CudaCache(NamedTuple):
    """`Cache` in common/cache.h."""

    data: Tensor | None
    slot_stride: Int32
    head_stride: Int64


class CudaMatmul(NamedTuple):
    """`gemm::Problem` in gemm/w4a16.h."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    tokens: Int32
    outputs: Int32
    inputs: Int32
    bits: Int32
    group: Int32
    bfloat16: bool
    scratch: Tensor | None


class CudaFusedMatmul(NamedTuple):
    """`gemm::FusedProblem` in gemm/fused.h."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    tokens: Int32
    outputs: Int32
    inputs: Int32
    bits: Int32
    group: Int32
    bfloat16: bool
    scratch: Tensor | None
    x_squares: Tensor | None
    residual: Tensor | None
    norm: Tensor | None
    y_squares: Tensor | None
    eps: Float32
    activation: Int32
    gated: bool


class CudaGather(NamedTuple):
    """`gemm::Gather` in gemm/gather.h."""

    rows: Tensor
    weight: Tensor
    y: Tensor
    tokens: Int32
    outputs: Int32
    inputs: Int32
    bits: Int32
    group: Int32
    bfloat16: bool


class CudaIntegerMatmul(NamedTuple):
    """`integer::Problem` in integer/integer.h."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    tokens: Int32
    outputs: Int32
    inputs: Int32
    bits: Int32
    group: Int32
    bfloat16: bool
    scratch: Tensor | None
    token_scales: Tensor
    nibbles: bool


class CudaTransform(NamedTuple):
    """`transform::Problem` in transform/transform.h."""

    x: Tensor
    factors: Address
    y: Tensor
    token_scales: Tensor | None
    tokens: Int32
    rows: Int32
    columns: Int32
    result: Int32
    scale: Float32
    highest_code: Int32
    bfloat16: bool


class CudaNorm(NamedTuple):
    """`elementwise::Norm` in elementwise/elementwise.h."""

    x: Tensor
    residual: Tensor | None
    sum: Tensor | None
    weight: Tensor
    y: Tensor
    tokens: Int32
    features: Int32
    eps: Float32
    wide_weight: bool
    bfloat16: bool


class CudaGate(NamedTuple):
    """`elementwise::Gate` in elementwise/elementwise.h."""

    gate_up: Tensor
    y: Tensor
    tokens: Int32
    features: Int32
    activation: Int32
    bfloat16: bool


class CudaRotary(NamedTuple):
    """`elementwise::Rotary` in elementwise/elementwise.h."""

    qkv: Tensor
    positions: Tensor
    slots: Tensor
    cos_sin: Tensor
    query_norm: Tensor | None
    key_norm: Tensor | None
    q: Tensor
    keys: CudaCache
    values: CudaCache
    tokens: Int32
    heads: Int32
    key_heads: Int32
    head_size: Int32
    rotated: Int32
    table_rows: Int32
    cache_slots: Int32
    eps: Float32
    interleaved: bool
    bfloat16: bool


class CudaAttention(NamedTuple):
    """`attention::Problem` in attention/attention.h."""

    q: Tensor
    out: Tensor
    keys: CudaCache
    values: CudaCache
    key_grids: CudaCache
    value_grids: CudaCache
    query_starts: Tensor
    key_starts: Tensor
    key_lengths: Tensor
    pages: Tensor | None
    sinks: Tensor | None
    partial: Tensor | None
    tokens: Int32
    sequences: Int32
    heads: Int32
    key_heads: Int32
    head_size: Int32
    cache_slots: Int32
    bits: Int32
    page_count: Int32
    max_queries: Int32
    window: Int32
    splits: Int32
    scale: Float32
    softcap: Float32
    causal: bool
    bfloat16: bool


class CudaAppend(NamedTuple):
    """`attention::Append` in attention/attention.h."""

    q: Tensor
    k: Tensor
    v: Tensor
    slots: Tensor
    key_offsets: Tensor
    key_scales: Tensor
    rotated_q: Tensor
    keys: CudaCache
    values: CudaCache
    key_grids: CudaCache
    value_grids: CudaCache
    tokens: Int32
    heads: Int32
    key_heads: Int32
    head_size: Int32
    cache_slots: Int32
    bits: Int32
    bfloat16: bool


class CudaLogits(NamedTuple):
    """`moe::Logits` in moe/moe.h."""

    x: Tensor
    router: Tensor
    bias: Tensor | None
    logits: Tensor
    tokens: Int32
    experts: Int32
    features: Int32
    bfloat16: bool


class CudaChoice(NamedTuple):
    """`moe::Choice` in moe/moe.h."""

    logits: Tensor
    indices: Tensor
    weights: Tensor
    tokens: Int32
    experts: Int32
    chosen: Int32
    normalize: bool
    bfloat16: bool


class CudaExperts(NamedTuple):
    """`moe::Layer` in moe/moe.h."""

    x: Tensor
    indices: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    y: Tensor
    outer: Tensor
    inner: Tensor
    order: Tensor
    tokens: Int32
    chosen: Int32
    experts: Int32
    hidden: Int32
    intermediate: Int32
    gate_up_bits: Int32
    gate_up_group: Int32
    down_bits: Int32
    down_group: Int32
    activation: Int32
    bfloat16: bool


class CudaPanel(NamedTuple):
    """`quantize::Panel` in quantize/rounding.h."""

    aim: Tensor
    error: Tensor
    feedback: Tensor
    table: Tensor | None
    problems: Int32
    channels: Int32
    columns: Int32
    max_code: Int32
    problem_stride: Int64
    feedback_problem_stride: Int64
    feedback_row_stride: Int64


class CudaSampling(NamedTuple):
    """`sampling::Problem` in sampling/sampling.h."""

    logits: Tensor
    settings: Tensor
    text: Tensor
    pages: Tensor
    bias_tokens: Tensor
    bias_values: Tensor
    masks: Tensor
    scores: Tensor
    segments: Tensor
    tokens: Tensor
    rows: Int32
    vocabulary: Int32
    text_slots: Int32
    page_count: Int32
    biases: Int32
    mask_count: Int32
    float32: bool
    bfloat16: bool
