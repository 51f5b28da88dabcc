"""Tiny models that see images, for the engine to run their text, and calls with an image for them."""

import copy
import inspect

import pytest
import torch
from support.engines import quantize_experts, separate_the_routing, sparse_blocks, to_nearest
from support.tiny import SETTINGS, with_outliers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

from awq.hf.experts import can_replace_experts
from awq.hf.tree import replace

IMAGE, VIDEO, IMAGE_START, IMAGE_END = range(260, 264)

_TEXT = {**SETTINGS, "hidden_size": 128, "head_dim": 32}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 8}
_QWEN_TOWER = {"depth": 1, "num_heads": 2, "patch_size": 4, "temporal_patch_size": 1}
_WIDE_QWEN_TOWER = {**_QWEN_TOWER, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128}
_QWEN_3_TOWER = {**_WIDE_QWEN_TOWER, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_QWEN_TEXT = {"rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]}, "rope_theta": 50.0}
_QWEN = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}

# The settings of the language model, of the tower, and of the whole.
VISION_MODELS = {
    "gemma3": (
        {**_MIXED, "final_logit_softcapping": 1.0},  # which the whole ignores
        _TOWER,
        {"mm_tokens_per_image": 4, "image_token_index": IMAGE},
    ),
    "mistral3": (
        {"model_type": "mistral", "sliding_window": 6},
        {"model_type": "pixtral", "head_dim": 16, **_TOWER},
        {"image_token_index": IMAGE, "spatial_merge_size": 1},
    ),
    "qwen2_vl": (_QWEN_TEXT, {**_QWEN_TOWER, "embed_dim": 32, "hidden_size": 128}, _QWEN),
    "qwen2_5_vl": ({**_QWEN_TEXT, **_MIXED, "use_sliding_window": True}, _WIDE_QWEN_TOWER, _QWEN),
    "qwen3_vl": (_QWEN_TEXT, _QWEN_3_TOWER, _QWEN),
    "qwen3_vl_moe": ({**_QWEN_TEXT, **_EXPERTS}, _QWEN_3_TOWER, _QWEN),
}


def needs_family(model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")


def vision_model(device, model_type, /, quantized=True, **text_settings):
    """As `small_model`. The tower stays as it is."""
    text, tower, whole = copy.deepcopy(VISION_MODELS[model_type])
    config = AutoConfig.for_model(model_type, text_config=_TEXT | text | text_settings, vision_config=tower, **whole)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = with_outliers(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    trunk = model.model.language_model
    if blocks := sparse_blocks(trunk):
        if not can_replace_experts(blocks[0]):
            pytest.skip("transformers 4 keeps these experts transposed")
        separate_the_routing(nn.ModuleDict({"model": trunk}))
    if quantized:
        quantize_experts(trunk)
        for name, module in list(trunk.named_modules()):
            if isinstance(module, nn.Linear):
                replace(trunk, name, to_nearest(module, 32))
    for parameter in model.parameters() if device != "cpu" else ():
        parameter.data = parameter.data.half()
    model.generation_config.eos_token_id = None
    return model.requires_grad_(False).to(device).eval()


def image_marks(model, ids):
    """Which tokens are an image's, as the model's processor would say it."""
    taken = inspect.signature(model.forward).parameters
    return {name: (ids == IMAGE).long() for name in ("token_type_ids", "mm_token_type_ids") if name in taken}


def call_with_image(model):
    """The image is four tokens."""
    ids, generator = torch.tensor([[5, IMAGE_START, *[IMAGE] * 4, IMAGE_END, 6]]), torch.Generator().manual_seed(0)
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **image_marks(model, ids)}
    pixels = torch.randn(1, 3, 16, 16, generator=generator)
    if "Qwen" in type(model).__name__:
        return call | {"pixel_values": pixels.view(16, -1), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    sizes = {"image_sizes": torch.tensor([[16, 16]])} if "Mistral" in type(model).__name__ else {}
    return call | {"pixel_values": pixels, **sizes}
