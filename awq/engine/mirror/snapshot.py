"""A transformers model, read into the engine's frozen weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from awq.engine.mirror.checks import UnsupportedError, family_of, fingerprint, trunk_of
from awq.engine.mirror.families import Family
from awq.engine.mirror.lora import LoraCopy, active_adapters, base_of, is_lora
from awq.engine.mirror.rotary import FULL, SCALED_QUERIES, SLIDING, UNTURNED, read_rotary
from awq.engine.weights import Architecture, LayerWeights, MLPWeights, ModelWeights, MoEWeights
from awq.hf.activations import kernel_activation
from awq.hf.context import context_length
from awq.hf.experts import experts_activation, fused_weights
from awq.modules.embedding import QuantEmbedding
from awq.modules.experts import QuantExperts
from awq.modules.fused import FusedLinear
from awq.ops.head import Head


class Snapshot:
    """A model's `weights`, which share its matrices and copy its norms, biases, sinks and adapters.

    Making one raises UnsupportedError unless the engine would compute what the model's own `forward` does.
    """

    def __init__(self, model: Any) -> None:
        self._family = family_of(model)
        self._device, self._dtype = model.device, model.dtype
        self._norms: list[tuple[Tensor, Tensor]] = []  # our copies, and the model's tensors
        self._biases: list[tuple[Tensor, Tensor]] = []
        self._sinks: list[tuple[Tensor, Tensor]] = []
        self._lora_layers: list[Any] = [module for module in model.modules() if is_lora(module)]
        self._adapters = tuple(dict.fromkeys(name for layer in self._lora_layers for name in layer.lora_A))
        self._loras: dict[FusedLinear, LoraCopy] = {}

        config, trunk, head = model.config.get_text_config(), trunk_of(model), model.lm_head
        embedding = trunk.embed_tokens
        architecture = _architecture(model, self._family)
        rotary, self._dynamic_limit = read_rotary(model, self._family, architecture.context)
        blocks = trunk.layers[: config.num_hidden_layers]
        takes_cpu_head = self._device.type == "cpu" and isinstance(head, nn.Linear) and head.bias is None
        self.weights = ModelWeights(
            architecture=architecture,
            device=self._device,
            dtype=self._dtype,
            rotary=rotary,
            embeddings=embedding.packed_weight if isinstance(embedding, QuantEmbedding) else embedding.weight.detach(),
            layers=tuple(self._layer(block, index, config) for index, block in enumerate(blocks)),
            final_norm=self._norm(trunk.norm),
            head=self._linear(model, "lm_head"),
            cpu_head=Head(head.weight) if takes_cpu_head else None,
            adapters=self._adapters,
            loras={linear: copy.stack for linear, copy in self._loras.items()},
        )
        self._copy()
        self._fingerprint = fingerprint(model)  # last, since fusing layers moves their weights

    def matches(self, model: Any) -> bool:
        """Whether the model is as it was read, apart from the writes that `refresh` takes in."""
        return fingerprint(model) == self._fingerprint

    def refresh(self) -> None:
        """Renews the copies in place: torch doesn't count a write through `.data`, or under inference mode."""
        if self.weights.cpu_head is not None:
            self.weights.cpu_head.refresh()
        self._copy()

    def check_length(self, tokens: int) -> None:
        """Raises UnsupportedError if the weights don't describe the model on a text of this length."""
        if self._dynamic_limit is not None and tokens > self._dynamic_limit:
            raise UnsupportedError("dynamic rotary scaling changes with each token past the model's original context")

    def active_adapter(self) -> str | None:
        """The adapter that the model's `forward` applies now, if any."""
        settings = active_adapters(self._lora_layers)
        if len(settings) > 1 or len(names := next(iter(settings), ())) > 1:
            raise UnsupportedError("several adapters are active at once")
        return next((name for name in names if name in self._adapters), None)

    def _copy(self) -> None:
        for lora in self._loras.values():
            lora.refresh()
        for pairs in filter(None, (self._norms, self._biases, self._sinks)):
            torch._foreach_copy_([ours for ours, _ in pairs], [theirs for _, theirs in pairs])
        if self._family.norm_offset:
            torch._foreach_add_([ours for ours, _ in self._norms], self._family.norm_offset)

    def _layer(self, block: Any, index: int, config: Any) -> LayerWeights:
        family, attention = self._family, block.self_attn
        mlp = block.mlp if hasattr(block, "mlp") else block.block_sparse_moe
        has_types = family.windows == "by layer type" and hasattr(config, "layer_types")
        layer_type = config.layer_types[index] if has_types else FULL
        has_window = layer_type == SLIDING or family.windows == "always"
        attention_output, mlp_input, mlp_output = family.norms
        return LayerWeights(
            rotary_table=UNTURNED if family.skips_rotary and not attention.use_rope else layer_type,
            query_table=SCALED_QUERIES if family.scales_late_queries else None,
            window=(has_window and config.sliding_window) or 0,
            softmax_scale=getattr(attention, "scaling", attention.head_dim**-0.5),
            attention_norm=self._norm(block.input_layernorm),
            qkv=self._linear(attention, *family.qkv),
            out=self._linear(attention, "o_proj"),
            mlp_norm=self._norm(getattr(block, mlp_input)),
            mlp=self._moe(mlp) if hasattr(mlp, "experts") else self._mlp(mlp),
            sinks=_widened(attention.sinks, self._sinks) if family.has_sinks else None,
            query_norm=self._norm(attention.q_norm) if family.norms_qk else None,
            key_norm=self._norm(attention.k_norm) if family.norms_qk else None,
            attention_output_norm=self._norm(getattr(block, attention_output)) if attention_output else None,
            mlp_output_norm=self._norm(getattr(block, mlp_output)) if mlp_output else None,
        )

    def _mlp(self, module: nn.Module) -> MLPWeights:
        gate_up, down = self._linear(module, *self._family.gate_up), self._linear(module, "down_proj")
        activation = getattr(module, self._family.activation)
        return MLPWeights(gate_up, kernel_activation(activation) or activation.forward, down)

    def _moe(self, block: Any) -> MoEWeights:
        router = getattr(block, self._family.router)
        routing = block if isinstance(router, nn.Linear) else router  # transformers 4, or 5
        experts: Any = block.experts
        activation: Any
        if isinstance(experts, QuantExperts):
            experts, activation = experts.stack, experts.activation
        else:
            experts, activation = fused_weights(experts), experts_activation(block)
        shared = None
        if hasattr(block, "shared_expert"):
            shared = block.shared_expert_gate.weight.detach(), self._mlp(block.shared_expert)
        normalizes = getattr(routing, "norm_topk_prob", True)
        bias = None if getattr(router, "bias", None) is None else router.bias.detach()
        rounds = isinstance(block.experts, QuantExperts) and block.experts.may_round_inputs
        return MoEWeights(router.weight.detach(), routing.top_k, normalizes, experts, activation, shared, bias, rounds)

    def _norm(self, module: Any) -> Tensor:
        return _widened(module.weight, self._norms)

    def _linear(self, parent: nn.Module, *names: str) -> FusedLinear:
        layers = [getattr(parent, name) for name in names]
        bases = list(map(base_of, layers))
        linear = FusedLinear(bases, self._bias(bases))
        if any(map(is_lora, layers)):
            self._loras[linear] = LoraCopy(layers, self._adapters, self._dtype, self._device)
        return linear

    def _bias(self, layers: Sequence[Any]) -> Tensor | None:
        if all(layer.bias is None for layer in layers):
            return None
        widths = [layer.out_features for layer in layers]
        bias = torch.zeros(sum(widths), dtype=self._dtype, device=self._device)
        parts = zip(bias.split(widths), (layer.bias for layer in layers), strict=True)
        self._biases += [(ours, theirs) for ours, theirs in parts if theirs is not None]
        return bias


def _widened(theirs: Tensor, copies: list[tuple[Tensor, Tensor]]) -> Tensor:
    """An fp32 tensor that `copies` will fill from the model's."""
    copies.append((ours := torch.empty_like(theirs, dtype=torch.float32), theirs))
    return ours


def _architecture(model: Any, family: Family) -> Architecture:
    config, trunk = model.config.get_text_config(), trunk_of(model)
    norm_eps, embedding_scale, logit_scale = config.rms_norm_eps, None, None
    if family.scales_embeddings:
        embedding_scale = torch.tensor(config.hidden_size**0.5, dtype=model.dtype).item()  # rounded, as Gemma's is
    if family.has_multipliers:
        # Only norms read the residual, so it is kept divided by its multiplier, and the blocks' outputs need none.
        multiplier = trunk.layers[0].residual_multiplier
        norm_eps, embedding_scale = norm_eps / multiplier**2, trunk.embedding_multiplier / multiplier
        logit_scale = 1 / config.logits_scaling
    bos_token = getattr(config, "bos_token_id", None)
    return Architecture(
        hidden_size=trunk.embed_tokens.embedding_dim,
        vocabulary=model.lm_head.out_features,
        key_heads=config.num_key_value_heads,
        head_size=trunk.layers[0].self_attn.head_dim,
        context=context_length(config) or config.max_position_embeddings,
        norm_eps=norm_eps,
        embedding_scale=embedding_scale,
        logit_scale=logit_scale,
        interleaves_rotary=family.interleaves_rotary,
        norms_whole_qk=family.norms_qk == "whole",
        qkv_clip=(family.clips_qkv and config.clip_qkv) or 0.0,
        score_cap=(family.caps_scores and config.attn_logit_softcapping) or 0.0,
        logit_cap=(family.caps_logits and config.final_logit_softcapping) or 0.0,
        bos_token=bos_token if isinstance(bos_token, int) else None,
    )
