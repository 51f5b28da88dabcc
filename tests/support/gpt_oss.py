"""A tiny gpt-oss, with all that sets it apart made large enough to matter."""

import copy
from itertools import chain

import pytest
import torch
from support.engines import rounded, to_nearest
from support.tiny import tiny_model
from torch import nn

from awq.hf.experts import fused_group
from awq.hf.install import replace_experts
from awq.hf.tree import replace

EXPERTS = 4
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "truncate": False}


@torch.no_grad()
def dense_gpt_oss():
    """Its routers read channels of their own, for the reason that `separate_the_routing` gives."""
    sizes = {"head_dim": 32, "num_local_experts": EXPERTS, "num_experts_per_tok": 2, "sliding_window": 5}
    model = tiny_model("gpt_oss", **sizes, rope_scaling=dict(YARN), attn_implementation="eager")
    if fused_group(model.model.layers[0].mlp) is None:
        pytest.skip("transformers 4 calls these experts otherwise")
    embeddings = model.model.embed_tokens.weight
    ranks = torch.rand(len(embeddings), EXPERTS, generator=torch.Generator().manual_seed(0)).argsort(dim=1)
    embeddings[:, :EXPERTS] = ranks / EXPERTS
    for block in model.model.layers:
        attention, router, experts = block.self_attn, block.mlp.router, block.mlp.experts
        attention.sinks.copy_(torch.linspace(-1, 3, len(attention.sinks)))
        experts.gate_up_proj.mul_(6)  # past the clamps
        experts.down_proj.mul_(0.1)
        for written in (attention.o_proj.weight.T, attention.o_proj.bias, experts.down_proj, experts.down_proj_bias):
            written[..., :EXPERTS] = 0
        block.post_attention_layernorm.weight[:EXPERTS] = 1
        router.weight.copy_(torch.eye(*router.weight.shape))
        router.bias.copy_(torch.tensor([0, 0, 0, -20]))  # so the last expert is never chosen
    model.generation_config.eos_token_id = None
    return model.requires_grad_(False)


def quantize_gpt_oss_experts(model):
    """Returns a copy with the same weights in transformers' own experts."""
    stock = copy.deepcopy(model)
    for ours, theirs in zip(model.model.layers, stock.model.layers, strict=True):
        group = fused_group(theirs.mlp)
        matrices = [group.weights(theirs.mlp, index) for index in range(EXPERTS)]
        experts = [[rounded(matrix.contiguous(), 32) for matrix in expert] for expert in matrices]
        for matrix, weight in zip(chain(*matrices), chain(*experts), strict=True):
            matrix.copy_(weight.dequantize())
        replace_experts(ours.mlp, experts)
    return stock


def gpt_oss_model(device, dtype=None):
    """As `small_model`."""
    quantize_gpt_oss_experts(model := dense_gpt_oss())
    for name, module in list(model.model.named_modules()):
        if isinstance(module, nn.Linear):
            replace(model.model, name, to_nearest(module, 32))
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, nn.Parameter) or name.endswith("bias"):  # not the rotary frequencies
            tensor.data = tensor.data.to(dtype)
    return model.to(device).eval()
