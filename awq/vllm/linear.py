"""Linear layers, the head and the embedding."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from awq.errors import InputError
from awq.formats.base import Format
from awq.ops import w4a16
from awq.ops.embedding import gather
from awq.quant.packing import WORD_BITS
from awq.quant.spec import Shape, WeightSpec
from awq.vllm.shard import Loader, Shard, hold

_QKV = {"q": 0, "k": 1, "v": 2}


@register_weight_loader_v2_supported_method
class PackedLinearMethod(LinearMethodBase):
    def __init__(self, layer: Any, format: Format, spec: WeightSpec) -> None:
        self.shard = self._shard_of(layer, format, spec)
        self.index = format.group_index if spec.activation_order else None

    def create_weights(self, layer: nn.Module, *args: Any, weight_loader: Loader, **kwargs: Any) -> None:
        shard = self.shard
        for name, data in shard.allocate().items():
            layer.register_parameter(name, self._parameter(layer, name, data, weight_loader))
        for name, loader in shard.unneeded.items():
            layer.register_parameter(name, parameter.BasevLLMParameter(data=torch.empty(0), weight_loader=loader))
        if self.index:  # a row for each of the joined layers; one that is never loaded is refused
            table = torch.full((len(shard.parts), shard.inputs), -1, dtype=torch.int32)
            layer.register_parameter(self.index, parameter.BasevLLMParameter(data=table, weight_loader=_load_table))

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        parameters = {name: getattr(layer, name) for name in self.shard.axes}
        tensors = {name: each.data for name, each in parameters.items()}
        if self.index:
            table = getattr(layer, self.index).data
            if not (table == table[0]).all():
                raise InputError(
                    f"The layers that vLLM joins as {layer.prefix} differ in their activation order. Use `awq serve`."
                )
            tensors[self.index] = table[0]
        weight = self.shard.unpack(tensors)
        if self.index:  # from here on, its first row has the input that each column multiplies
            table[0] = torch.arange(weight.in_features) if weight.input_order is None else weight.input_order
        hold(parameters.values(), w4a16.pack(replace(weight, input_order=None)).words)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.index:
            x = x.index_select(-1, getattr(layer, self.index)[0])
        return w4a16.linear(x, self.shard.packed(getattr(layer, self.shard.format.codes)), bias)

    def _shard_of(self, layer: Any, format: Format, spec: WeightSpec) -> Shard:
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        rank = 0 if inputs == layer.input_size else layer.tp_rank
        parts = tuple(layer.output_partition_sizes)
        return Shard(format, spec, parts, inputs, layer.input_size, rank, layer.params_dtype)

    def _parameter(self, layer: Any, name: str, data: Tensor, load: Loader) -> Any:
        """vLLM's classes cut out a rank's outputs, and the inputs of its codes."""
        axes = self.shard.axes[name]
        packing = {"packed_dim": axes.packed, "packed_factor": Fraction(WORD_BITS, self.shard.spec.bits)}
        if name == self.shard.format.codes:
            sides = {"input_dim": axes.inputs, "output_dim": axes.outputs}
            return parameter.PackedvLLMParameter(data=data, weight_loader=load, **sides, **packing)
        given = {"data": data, "weight_loader": self.shard.with_own_groups(name, load), "output_dim": axes.outputs}
        if axes.packed is None:
            return parameter.ChannelQuantScaleParameter(**given)
        return parameter.PackedColumnParameter(**given, **packing)


class PackedVocabularyMethod(PackedLinearMethod):
    """The head or the embedding, whose outputs are the tokens. vLLM pads those, and divides them among its ranks."""

    def embedding(self, layer: nn.Module, tokens: Tensor) -> Tensor:
        return gather(tokens, self.shard.packed(getattr(layer, self.shard.format.codes)), self.shard.dtype)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> Any:
        return _tied(layer, embed_tokens) or super().tie_weights(layer, embed_tokens)

    def _shard_of(self, layer: Any, format: Format, spec: WeightSpec) -> Shard:
        rows, width = layer.num_embeddings_padded // layer.tp_size, layer.embedding_dim
        dtype = getattr(layer, "params_dtype", torch.get_default_dtype())
        return Shard(format, spec, (rows,), width, width, 0, dtype)

    def _parameter(self, layer: Any, name: str, data: Tensor, load: Loader) -> Any:
        """vLLM's own loader takes padding along the first axis only, and no vocabulary that ends inside a word."""
        shard, axes = self.shard, self.shard.axes[name]
        expected = shard.format.layout(shard.spec, Shape(layer.org_vocab_size, shard.inputs))[name]
        first = layer.shard_indices.padded_org_vocab_start_index
        start = first * shard.spec.bits // WORD_BITS if axes.packed == axes.outputs else first

        def load_rows(param: Tensor, loaded_weight: Tensor) -> None:
            if problem := expected.misfit(loaded_weight.shape, loaded_weight.dtype):
                raise InputError(f"The vocabulary has {name} {problem}. The checkpoint doesn't match its config.")
            target, source = (each.movedim(axes.outputs, 0) for each in (param.data, loaded_weight))
            rows = source[start : start + len(target)]
            target[len(rows) :] = 0
            target[: len(rows)].copy_(rows)

        return parameter.BasevLLMParameter(data=data, weight_loader=load_rows)


class PlainHeadMethod(UnquantizedEmbeddingMethod):
    """A head that the checkpoint doesn't list as quantized, though it may be tied to an embedding that is."""

    def tie_weights(self, layer: nn.Module, embed_tokens: Any) -> Any:
        return _tied(layer, embed_tokens) or super().tie_weights(layer, embed_tokens)


class TiedHeadMethod(LinearMethodBase):
    """A head with no weight of its own, which multiplies by the packed embedding."""

    def __init__(self, embedding: Any) -> None:
        self.table = embedding

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        """It has none."""

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Any:
        return self.table.quant_method.apply(self.table, x, bias)


def _tied(head: Any, embedding: nn.Module) -> Any:
    """The head, tied to the embedding if that is packed. Otherwise None."""
    if not isinstance(getattr(embedding, "quant_method", None), PackedVocabularyMethod):
        return None
    for name in dict(head.named_parameters()).keys() - {"bias"}:
        delattr(head, name)
    head.quant_method = TiedHeadMethod(embedding)
    return head


def _load_table(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
    """A checkpoint may store the joined layers apart, whole, or in runs."""
    ids = loaded_shard_id if isinstance(loaded_shard_id, tuple) else (loaded_shard_id,)
    for row in range(len(param)) if loaded_shard_id is None else (_QKV.get(each, each) for each in ids):
        param.data[row].copy_(loaded_weight)
