"""The CPU kernels' arguments: the structs of awq_cpu/kernels.h, which says what their fields hold."""

from typing import NamedTuple

from torch import Tensor

from awq.ops.structs import Float64, Int64


class CpuStrides(NamedTuple):
    """The strides of keys or values [slots, key heads, head size], in elements."""

    slot: Int64
    head: Int64


class CpuHeads(NamedTuple):
    queries: Int64
    keys: Int64
    size: Int64
    slots: Int64
    key_strides: CpuStrides
    value_strides: CpuStrides


class CpuGrids(NamedTuple):
    """A quantized cache's grids. A plain cache has 0 bits."""

    bits: Int64
    key_strides: CpuStrides
    value_strides: CpuStrides


class CpuFactorSizes(NamedTuple):
    left: Int64
    right: Int64


class CpuMatmul(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    tokens: Int64
    outputs: Int64
    inputs: Int64
    bits: Int64
    group_size: Int64
    dtype: Int64
    rounds_inputs: Int64


class CpuGather(NamedTuple):
    rows: Tensor
    weight: Tensor
    y: Tensor
    tokens: Int64
    outputs: Int64
    inputs: Int64
    bits: Int64
    group_size: Int64
    dtype: Int64


class CpuNorm(NamedTuple):
    x: Tensor
    residual: Tensor | None
    weight: Tensor
    y: Tensor
    tokens: Int64
    features: Int64
    dtype: Int64
    eps: Float64


class CpuActivation(NamedTuple):
    gate_up: Tensor
    y: Tensor
    tokens: Int64
    features: Int64
    kind: Int64
    dtype: Int64


class CpuRotary(NamedTuple):
    qkv: Tensor
    positions: Tensor
    slots: Tensor
    cos_sin: Tensor
    keys: Tensor
    values: Tensor
    query_norm: Tensor | None
    key_norm: Tensor | None
    q: Tensor
    tokens: Int64
    heads: CpuHeads
    known_positions: Int64
    rotated: Int64
    interleaved: Int64
    dtype: Int64
    eps: Float64


class CpuAttention(NamedTuple):
    q: Tensor
    keys: Tensor
    key_grids: Tensor | None
    values: Tensor
    value_grids: Tensor | None
    query_starts: Tensor
    key_starts: Tensor
    key_lengths: Tensor
    pages: Tensor | None
    sinks: Tensor | None
    y: Tensor
    tokens: Int64
    heads: CpuHeads
    grids: CpuGrids
    sequences: Int64
    page_count: Int64
    max_queries: Int64
    causal: Int64
    window: Int64
    dtype: Int64
    scale: Float64
    softcap: Float64


class CpuScreen(NamedTuple):
    weight: Tensor
    rows: Tensor | None
    outputs: Int64
    inputs: Int64
    dtype: Int64


class CpuLogits(NamedTuple):
    x: Tensor
    y: Tensor
    head: CpuScreen
    tokens: Int64
    top: Int64
    dtype: Int64


class CpuRoute(NamedTuple):
    x: Tensor
    router: Tensor
    bias: Tensor | None
    indices: Tensor
    weights: Tensor
    tokens: Int64
    hidden: Int64
    experts: Int64
    top_k: Int64
    normalize: Int64
    dtype: Int64


class CpuExperts(NamedTuple):
    x: Tensor
    indices: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    y: Tensor
    tokens: Int64
    hidden: Int64
    experts: Int64
    top_k: Int64
    intermediate: Int64
    gate_up_bits: Int64
    gate_up_group: Int64
    down_bits: Int64
    down_group: Int64
    activation: Int64
    dtype: Int64
    rounds_inputs: Int64


class CpuSharedExpert(NamedTuple):
    x: Tensor
    gate: Tensor
    shared: Tensor
    routed: Tensor
    y: Tensor
    tokens: Int64
    hidden: Int64
    dtype: Int64


class CpuQueryKeyNorm(NamedTuple):
    qkv: Tensor
    query_weight: Tensor
    key_weight: Tensor
    y: Tensor
    tokens: Int64
    query_features: Int64
    key_features: Int64
    dtype: Int64
    eps: Float64
    limit: Float64


class CpuAppend(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    slots: Tensor
    key_offsets: Tensor
    key_scales: Tensor
    key_codes: Tensor
    key_grids: Tensor | None
    value_codes: Tensor
    value_grids: Tensor | None
    y: Tensor
    tokens: Int64
    heads: CpuHeads
    grids: CpuGrids
    dtype: Int64


class CpuTransform(NamedTuple):
    x: Tensor
    factors: Tensor
    y: Tensor
    tokens: Int64
    sizes: CpuFactorSizes
    dtype: Int64
    scale: Float64


class CpuRounding(NamedTuple):
    x: Tensor
    factors: Tensor
    codes: Tensor
    scales: Tensor
    tokens: Int64
    sizes: CpuFactorSizes
    bits: Int64
    dtype: Int64
    clip: Float64


class CpuIntegerMatmul(NamedTuple):
    x: Tensor
    factors: Tensor
    weight: Tensor
    bias: Tensor | None
    y: Tensor
    tokens: Int64
    outputs: Int64
    sizes: CpuFactorSizes
    bits: Int64
    dtype: Int64
    clip: Float64


class CpuPanel(NamedTuple):
    aim: Tensor
    error: Tensor
    feedback: Tensor
    table: Tensor | None
    problems: Int64
    channels: Int64
    columns: Int64
    max_code: Int64
    problem_stride: Int64
    feedback_problem_stride: Int64
    feedback_row_stride: Int64
    dtype: Int64


class CpuSampling(NamedTuple):
    logits: Tensor
    settings: Tensor
    text: Tensor
    pages: Tensor
    bias_tokens: Tensor
    bias_values: Tensor
    masks: Tensor
    tokens: Tensor
    rows: Int64
    vocabulary: Int64
    text_slots: Int64
    page_count: Int64
    biases: Int64
    mask_count: Int64
    dtype: Int64


class CpuColumns(NamedTuple):
    x: Tensor
    order: Tensor | None
    y: Tensor
    tokens: Int64
    features: Int64
    y_stride: Int64
    dtype: Int64


# In the order of `Kernels` in kernels.h: a launch names its kernel by its place here.
KERNELS = (
    CpuMatmul,
    CpuNorm,
    CpuActivation,
    CpuRotary,
    CpuAttention,
    CpuScreen,
    CpuLogits,
    CpuRoute,
    CpuExperts,
    CpuSharedExpert,
    CpuQueryKeyNorm,
    CpuAppend,
    CpuTransform,
    CpuRounding,
    CpuIntegerMatmul,
    CpuGather,
    CpuPanel,
    CpuSampling,
    CpuColumns,
)
