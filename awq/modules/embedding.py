"""A quantized embedding, and the head that is tied to it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from awq.errors import InputError
from awq.formats import COMPRESSED
from awq.formats.plain import QuantizedWeight
from awq.modules.packed import Form, PackedModule, join_scales, split_scales
from awq.ops import w4a16
from awq.ops.dispatch import autocast, needs_dispatcher
from awq.ops.embedding import gather
from awq.ops.w4a16 import PackedWeight


class QuantEmbedding(PackedModule):
    """An embedding whose output has the type of `scale`, which follows `.to()`. Gemma's scale is not 1."""

    format = COMPRESSED  # no other has a place for it
    packed: Tensor  # the words of `packed_weight`
    scale: Tensor

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, scale: float = 1.0) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = weight.shape
        self._pack(iter([weight]))
        self._is_scaled = scale != 1
        self.register_buffer("scale", torch.tensor(scale, dtype=dtype, device=weight.q.device), persistent=False)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":  # `hasattr` must still say no
            raise AttributeError(
                "A quantized embedding has no dense weight to read or resize. Quantize with `--head-bits 16`, or use "
                "the copy that `awq convert DIR OUT --format dense` writes."
            )
        return super().__getattr__(name)

    @property
    def packed_weight(self) -> PackedWeight:
        return self._packed("packed")

    def forward(self, input: Tensor) -> Tensor:
        # On a GPU the check would wait for the device, so there an unknown token gives NaN.
        if input.is_cpu and not needs_dispatcher(input) and ((input < 0) | (input >= self.num_embeddings)).any():
            raise InputError(f"Token ids go from 0 to {self.num_embeddings - 1}. Use the model's own tokenizer.")
        # A GPU's kernel writes 16 bits only, which serve a float32 model that trains under autocast.
        is_wide = input.is_cuda and self.scale.dtype is torch.float32
        rows = gather(input, self.packed_weight, (autocast(self.scale) if is_wide else self.scale).dtype)
        rows = rows.to(self.scale.dtype)
        return rows * self.scale if self._is_scaled else rows

    def unpack(self) -> QuantizedWeight:
        """Exactly the weight that the module was given."""
        return join_scales(w4a16.unpack(self.packed_weight), self.scale_rest)

    def extra_repr(self) -> str:
        spec = self.packed_weight.spec
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={spec.bits}, group_size={spec.group_size}"

    def _stored_layers(self) -> dict[str, Form]:
        return {"": self._forms["packed"]}

    def _weights(self) -> list[QuantizedWeight]:
        return [self.unpack()]

    def _pack(self, weights: Iterator[QuantizedWeight]) -> None:
        (weight,) = weights
        plain, rest = split_scales(weight)
        self._hold({"packed": w4a16.pack(plain)}, scale_rest=rest)


class TiedHead(nn.Module):
    """A head that multiplies by the weight of a quantized embedding, on whichever device that is."""

    bias: Tensor | None

    def __init__(self, embedding: QuantEmbedding, bias: Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = embedding.num_embeddings, embedding.embedding_dim
        self._embedding = (embedding,)  # not a submodule, or the state dict would hold the weight twice
        self.register_buffer("bias", None if bias is None else bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        weight = self._embedding[0].packed_weight
        device = weight.words.device
        return w4a16.linear(x.to(device), weight, None if self.bias is None else self.bias.to(device)).to(x.device)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
