"""A model as the engine takes it: a frozen description of its architecture and weights.

The engine never writes to these tensors, and its recorded steps point into them, so they must stay where they are.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from awq.errors import InputError
from awq.modules.fused import FusedLinear
from awq.ops import moe
from awq.ops.head import Head
from awq.ops.w4a16 import PackedWeight


@dataclass(frozen=True)
class Architecture:
    """The sizes and settings that all layers share. A cap or a clip of 0 is none."""

    hidden_size: int
    vocabulary: int
    key_heads: int
    head_size: int
    context: int  # in tokens
    norm_eps: float
    embedding_scale: float | None = None
    logit_scale: float | None = None  # above 0
    interleaves_rotary: bool = False  # a channel turns with its neighbour, rather than with one in the other half
    norms_whole_qk: bool = False  # the query and key norms span all of a token's heads, rather than each head
    qkv_clip: float = 0.0  # applied after those norms, and only with them
    score_cap: float = 0.0  # soft, on attention scores
    logit_cap: float = 0.0  # soft
    bos_token: int | None = None


@dataclass(frozen=True)
class Rotary:
    """A rotary embedding, whose frequencies may depend on the text's length, as LongRoPE's do.

    `table(name, positions)` is fp32 [positions, R] on the device: R / 2 cosines, then the sines. The positions
    start at 0, and the largest decides the frequencies.
    """

    table: Callable[[str, Tensor], Tensor]
    spans: tuple[int, ...]  # for each set of frequencies in turn, the longest text that has it

    def span(self, length: int) -> int:
        """The longest text that has the same frequencies as one of this length."""
        return next((span for span in self.spans if length <= span), self.spans[-1])


@dataclass(frozen=True)
class LoraStack:
    """All adapters of one matmul, side by side along their ranks, so that two matmuls serve any mix of them."""

    down: Tensor  # [ranks, inputs]
    up: Tensor  # [outputs, ranks], with the adapters' scales
    owners: Tensor  # int32 [ranks]: each one's adapter


@dataclass(frozen=True)
class MLPWeights:
    gate_up: FusedLinear
    activation: str | Callable[[Tensor], Tensor]  # a kernel's name, or a function that has no kernel
    down: FusedLinear


@dataclass(frozen=True)
class MoEWeights:
    router: Tensor  # [experts, hidden]
    top_k: int
    normalizes_top_k: bool
    experts: moe.Stack | tuple[Tensor, Tensor]  # quantized, or the dense gate_up and down
    activation: str
    shared_expert: tuple[Tensor, MLPWeights] | None = None  # its gate [1, hidden], and its MLP
    router_bias: Tensor | None = None  # [experts]
    rounds_inputs: bool = False


@dataclass(frozen=True)
class LayerWeights:
    """One decoder layer. Norms are the fp32 factors of an RMSNorm."""

    rotary_table: str  # its name; layers share tables
    window: int  # in tokens; 0 for full attention
    softmax_scale: float
    attention_norm: Tensor
    qkv: FusedLinear
    out: FusedLinear
    mlp_norm: Tensor
    mlp: MLPWeights | MoEWeights
    query_table: str | None = None  # the name of the queries' rotary table, if they have their own
    sinks: Tensor | None = None  # fp32 [heads]
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    attention_output_norm: Tensor | None = None
    mlp_output_norm: Tensor | None = None


@dataclass(frozen=True)
class ModelWeights:
    architecture: Architecture
    device: torch.device
    dtype: torch.dtype  # the activations'
    rotary: Rotary
    embeddings: Tensor | PackedWeight  # [vocabulary, hidden], in `dtype`, in 16 bits or quantized
    layers: tuple[LayerWeights, ...]
    final_norm: Tensor
    head: FusedLinear
    cpu_head: Head | None = None  # the same weight, on a kernel that is faster for a few rows
    adapters: tuple[str, ...] = ()  # their names
    loras: dict[FusedLinear, LoraStack] = field(default_factory=dict)

    def drafting_for(self, target: "ModelWeights") -> "ModelWeights":
        """This model, to take the target's pieces: with the target's context, and none of its adapters."""
        if self.device != target.device:
            raise InputError(f"The draft model is on {self.device} and the model on {target.device}. Put both on one.")
        architecture = replace(self.architecture, context=target.architecture.context)
        rotary = Rotary(self.rotary.table, target.rotary.spans)
        return replace(self, architecture=architecture, rotary=rotary, adapters=target.adapters, loras={})
