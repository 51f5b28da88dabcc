"""An embedding and a head that compute in float32 on weights that stay in 16 bits.

Widening them would change no value, and would add up to half of a small 4-bit model's size.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from awq.ops.dispatch import needs_dispatcher
from awq.ops.head import Head

_MAX_KERNEL_TOKENS = 16  # beyond this, widening the weight costs less than a matmul without tiles
_SLAB_WEIGHTS = 1 << 19  # widened at a time, so that they stay in cache


class NarrowEmbedding(nn.Embedding):
    """An embedding whose output has the type of `scale`, which follows `.to()`. Gemma's scale is not 1."""

    scale: Tensor

    def __init__(self, weight: nn.Parameter, padding_idx: int | None, scale: Tensor) -> None:
        super().__init__(weight.shape[0], weight.shape[1], padding_idx, _weight=weight)
        self.weight = weight  # the same object, which the head may share
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).to(self.scale.dtype) * self.scale


class NarrowLinear(nn.Linear):
    """A linear layer whose output has the type of its input."""

    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)  # nn.Linear's would draw random weights
        self.out_features, self.in_features = weight.shape
        self.weight = weight
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        x, weight = input.reshape(-1, input.shape[-1]), self.weight
        is_recorded = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        if x.dtype == weight.dtype or not x.is_cpu or is_recorded or needs_dispatcher(x):
            y = functional.linear(x, weight.to(x.dtype))
        elif len(x) <= _MAX_KERNEL_TOKENS:
            y = Head(weight)(x).to(x.dtype)
        else:
            y, step = x.new_empty((len(x), len(weight))), max(1, _SLAB_WEIGHTS // self.in_features)
            for rows, columns in zip(weight.split(step), y.split(step, dim=1), strict=True):
                columns.copy_(functional.linear(x, rows.to(x.dtype)))
        return (y if self.bias is None else y.add_(self.bias)).view(*input.shape[:-1], len(weight))


def _keep_head_narrow(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    """`resize_token_embeddings` puts a plain 16-bit Linear in the head's place, which can't take float32 inputs."""
    if type(new) is nn.Linear and isinstance(parent._modules.get(name), NarrowLinear):
        new.__class__ = NarrowLinear


nn.modules.module.register_module_module_registration_hook(_keep_head_narrow)
