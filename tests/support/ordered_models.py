"""Tiny models in GPTQ's activation order."""

import dataclasses

import torch
from support.engines import rounded, small_model
from torch import nn

from awq.hf.tree import replace
from awq.modules.quant_linear import QuantLinear


def ordered_model(device, shared):
    """With `shared`, the layers that read one input have one order, as when one Hessian served them."""
    model = small_model(device, "qwen2", skip=("_proj",))
    for index, (name, layer) in enumerate(list(model.model.named_modules())):
        if isinstance(layer, nn.Linear):
            seed = sum(name.rpartition(".")[0].encode()) if shared else index
            order = torch.randperm(layer.in_features, generator=torch.Generator().manual_seed(seed)).int().to(device)
            weight = dataclasses.replace(rounded(layer.weight[:, order], 32), input_order=order)
            replace(model.model, name, QuantLinear(weight, layer.bias))
    return model
