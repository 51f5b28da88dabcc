"""The forward pass: one decoder for every family, over packed tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from awq.engine.cache import KVCache, KVLayout
from awq.engine.weights import LayerWeights, MLPWeights, ModelWeights, MoEWeights
from awq.modules.fused import FusedLinear
from awq.ops import moe
from awq.ops.activation import gated_activation
from awq.ops.attention import cached_attention
from awq.ops.attention.reference import AttentionParams
from awq.ops.embedding import gather
from awq.ops.kv import quantize_and_cache, quantized_attention
from awq.ops.norm import add_rms_norm, rms_norm
from awq.ops.qk_norm import norm_queries_and_keys
from awq.ops.rotary import rotate_and_cache
from awq.ops.shared_expert import add_shared_expert
from awq.ops.w4a16 import PackedWeight, fused

MAX_CPU_HEAD_ROWS = 16  # a plain matmul is faster for more

Observer = Callable[[LayerWeights, Tensor, Tensor], None]  # sees a layer's queries, and its keys in a plain cache
Normed = Tensor | fused.DeferredNorm  # a norm is deferred only for a reader that can finish it


@dataclass(frozen=True)
class ForwardBatch:
    """Where the T new tokens of B sequences stand, in prefill and decoding alike. Tensors are int32, on the device."""

    rows: Tensor  # [T], counting from 0
    positions: Tensor  # [T]
    slots: Tensor  # [T]
    query_starts: Tensor  # [B + 1]
    key_starts: Tensor  # [B], virtual slots
    key_lengths: Tensor  # [B], these tokens included
    pages: Tensor
    max_queries: int
    adapters: Tensor | None = None  # [T], each token's, or -1


class _Join(NamedTuple):
    """How a block's output joins the residual, and what reads the sum."""

    residual: Tensor
    output_norm: Tensor | None  # before the addition
    norm: Tensor  # after it
    reader: FusedLinear | None  # if one matmul is the only one


def _first_matmul(mlp: MLPWeights | MoEWeights) -> FusedLinear | None:
    return mlp.gate_up if isinstance(mlp, MLPWeights) else None


class Decoder:
    """The computation over a model's weights. It has no state: each pass is given its batch and its cache."""

    def __init__(self, weights: ModelWeights) -> None:
        self.weights, self.architecture = weights, weights.architecture
        self.device, self.dtype = weights.device, weights.dtype
        self.embedding_rows = weights.embeddings.shape[0]
        self.logit_dtype = torch.float32 if self.device.type == "cpu" else self.dtype

    def layout(self, kv_bits: int | None) -> KVLayout:
        key_heads, head_size = self.architecture.key_heads, self.architecture.head_size
        return KVLayout(len(self.weights.layers), key_heads, head_size, self.dtype, kv_bits)

    def rotary_tables(self, positions: Tensor) -> dict[str, Tensor]:
        """The cosines and sines at these positions, by the table's name."""
        names = {name for layer in self.weights.layers for name in (layer.rotary_table, layer.query_table) if name}
        return {name: self.weights.rotary.table(name, positions) for name in names}

    def embed(self, tokens: Tensor, out: Tensor | None = None) -> Tensor:
        table, scale = self.weights.embeddings, self.architecture.embedding_scale
        if isinstance(table, Tensor) and table.dtype is self.dtype:
            hidden = torch.index_select(table, 0, tokens, out=out)
        else:  # a 16-bit table in an fp32 model, or a quantized one
            rows = table.index_select(0, tokens) if isinstance(table, Tensor) else gather(tokens, table, self.dtype)
            hidden = rows.to(self.dtype) if out is None else out.copy_(rows)
        return hidden if scale is None else hidden.mul_(scale)

    def forward(
        self,
        residual: Tensor,
        batch: ForwardBatch,
        cache: KVCache,
        output_rows: Tensor | None = None,
        observer: Observer | None = None,
    ) -> Tensor:
        """Maps embeddings [T, hidden], which it overwrites, to the head's input for `output_rows` or for all rows."""
        eps, layers, final_norm = self.architecture.norm_eps, self.weights.layers, self.weights.final_norm
        adapters = batch.adapters
        x: Normed = rms_norm(residual, layers[0].attention_norm, eps)
        for index, layer in enumerate(layers):
            following = layers[index + 1] if index + 1 < len(layers) else None
            mixed = self._attend(index, x, batch, cache, observer)
            if following is None and output_rows is not None:  # the other rows gave only their keys and values
                mixed, residual = mixed.index_select(0, output_rows), residual.index_select(0, output_rows)
                adapters = None if adapters is None else adapters.index_select(0, output_rows)
                if len(output_rows) == 0:
                    return residual
            mlp = layer.mlp
            join = _Join(residual, layer.attention_output_norm, layer.mlp_norm, _first_matmul(mlp))
            x = self._linear_and_join(layer.out, mixed, join, adapters)
            norm, reader = (following.attention_norm, following.qkv) if following else (final_norm, None)
            join = _Join(residual, layer.mlp_output_norm, norm, reader)
            if isinstance(mlp, MoEWeights):
                x = self._join(self._moe(cast(Tensor, x), mlp, adapters), join)
            else:
                x = self._linear_and_join(mlp.down, self._gate_up(x, mlp, adapters), join, adapters)
        return cast(Tensor, x)

    def logits(self, hidden: Tensor, top: int = 0) -> Tensor:
        """The head's output. With `top`, only that many of each row's largest are exact; the rest may be too low."""
        cpu_head, cap = self.weights.cpu_head, self.architecture.logit_cap
        if cpu_head is not None and len(hidden) <= MAX_CPU_HEAD_ROWS:
            logits = cpu_head(hidden, top)
        else:
            logits = self.weights.head(hidden).to(self.logit_dtype)
        if (scale := self.architecture.logit_scale) is not None:
            logits.mul_(scale)
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _attend(self, index: int, x: Normed, batch: ForwardBatch, cache: KVCache, observer: Observer | None) -> Tensor:
        architecture, layer, stored = self.architecture, self.weights.layers[index], cache.layers[index]
        params = AttentionParams(
            *(batch.query_starts, batch.key_starts, batch.key_lengths, batch.max_queries),
            causal=True,
            window=layer.window,
            scale=layer.softmax_scale,
            softcap=architecture.score_cap,
            pages=batch.pages,
            sinks=layer.sinks,
        )
        qkv = self._linear(layer.qkv, x, batch.adapters)
        if cache.balances:
            k, v = qkv.new_empty(2, len(qkv), architecture.key_heads, architecture.head_size).unbind()
            q = self._rotate(layer, qkv, batch.positions, batch.rows, cache.rotary_tables, k, v)
            parts = (stored[0], stored[1], stored[2], stored[3])
            q = quantize_and_cache(q, k, v, batch.slots, *cache.balances[index], *parts)
            return quantized_attention(q, *parts, **params._asdict()).flatten(1)
        keys, values = stored
        q = self._rotate(layer, qkv, batch.positions, batch.slots, cache.rotary_tables, keys, values)
        if observer is not None:
            observer(layer, q, keys)
        return cached_attention(q, keys, values, *params).flatten(1)

    def _rotate(
        self,
        layer: LayerWeights,
        qkv: Tensor,
        positions: Tensor,
        slots: Tensor,
        tables: dict[str, Tensor],
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        """Returns the rotated queries, and writes the rotated keys and the values to their slots."""
        architecture, eps = self.architecture, self.architecture.norm_eps
        query_norm, key_norm = layer.query_norm, layer.key_norm
        if architecture.norms_whole_qk and query_norm is not None and key_norm is not None:
            qkv = norm_queries_and_keys(qkv, query_norm, key_norm, eps, architecture.qkv_clip)
            query_norm = key_norm = None
        rest = keys, values, architecture.interleaves_rotary, query_norm, key_norm, eps
        q = rotate_and_cache(qkv, positions, slots, tables[layer.query_table or layer.rotary_table], *rest)
        if layer.query_table:  # the op turns queries and keys by one table, so a second call overwrites the keys
            rotate_and_cache(qkv, positions, slots, tables[layer.rotary_table], *rest)
        return q

    def _fusable(
        self, linear: FusedLinear | None, tokens: int, adapters: Tensor | None
    ) -> tuple[PackedWeight, Tensor | None] | None:
        """The matmul's weight and bias, if it can take the small ops on either side into its own kernel."""
        if linear is None or (adapters is not None and linear in self.weights.loras):
            return None
        operands = linear.plain_operands()
        return operands if operands and fused.takes(operands[0], tokens, self.dtype) else None

    def _linear(self, linear: FusedLinear, x: Normed, adapters: Tensor | None) -> Tensor:
        if not isinstance(x, Tensor):
            operands = linear.plain_operands()
            assert operands is not None
            return fused.linear(x, *operands)
        if adapters is None or (lora := self.weights.loras.get(linear)) is None:
            return linear(x)
        low_rank = (x @ lora.down.T).masked_fill_(lora.owners != adapters[:, None], 0)
        return linear(x).addmm_(low_rank, lora.up.T)

    def _linear_and_join(self, linear: FusedLinear, x: Tensor, join: _Join, adapters: Tensor | None) -> Normed:
        operands = self._fusable(linear, len(x), adapters)
        if operands and join.output_norm is None and self._fusable(join.reader, len(x), adapters):
            return fused.linear_add_norm(x, *operands, join.residual, join.norm, self.architecture.norm_eps)
        return self._join(self._linear(linear, x, adapters), join)

    def _join(self, x: Tensor, join: _Join) -> Tensor:
        eps = self.architecture.norm_eps
        x = x if join.output_norm is None else rms_norm(x, join.output_norm, eps)
        return add_rms_norm(x, join.residual, join.norm, eps)

    def _gate_up(self, x: Normed, weights: MLPWeights, adapters: Tensor | None) -> Tensor:
        if not isinstance(weights.activation, str):
            gate, up = self._linear(weights.gate_up, x, adapters).chunk(2, dim=1)
            return weights.activation(gate) * up
        if operands := self._fusable(weights.gate_up, len(x if isinstance(x, Tensor) else x.values), adapters):
            return fused.linear(x, *operands, gate=weights.activation)
        return gated_activation(self._linear(weights.gate_up, x, adapters), weights.activation)

    def _moe(self, x: Tensor, weights: MoEWeights, adapters: Tensor | None) -> Tensor:
        routing = moe.route(x, weights.router, weights.top_k, weights.normalizes_top_k, weights.router_bias)
        routed = moe.experts(x, *routing, weights.experts, weights.activation, weights.rounds_inputs)
        if weights.shared_expert is None:
            return routed
        gate, mlp = weights.shared_expert
        return add_shared_expert(x, gate, self._linear(mlp.down, self._gate_up(x, mlp, adapters), adapters), routed)
