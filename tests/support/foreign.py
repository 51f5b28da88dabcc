"""Checkpoints as other tools write them, made from the files that transformers saves, without awq's quantizer."""

import re
import shutil
from dataclasses import replace

import torch
import transformers
from support.checkpoints import editing_json, editing_tensors
from support.tiny import SETTINGS, save_tiny, tiny_model
from support.transformed import transform_for

from awq.formats import GEMM, TRANSFORMED
from awq.formats.plain import QuantizedWeight
from awq.formats.transformed import INPUT_BITS
from awq.quant.choices import PER_CHANNEL
from awq.quant.spec import Recipe, WeightSpec

_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
ARCHITECTURES = {
    "mixtral": {"num_local_experts": 11, "num_experts_per_tok": 2},  # past 10, text order is not numerical order
    "qwen2_moe": {**_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 64},
    "deepseek_v3": {**_EXPERTS, **_LATENT, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
    "gptj": {"rotary_dim": 8},
    "mpt": {"d_model": 64, "n_heads": 4, "n_layers": 2},
}
WITH_IMAGES = {"llava": "llama", "gemma3": "gemma3_text"}
_BLOCK_MATRIX = re.compile(r"(?!.*(vision|\.gate\.|_gate\.)).*\.\d+\..*\.weight")


def model_of(model_type):
    if model_type == "falcon":  # its head_dim can't be set
        settings = {key: value for key, value in SETTINGS.items() if key != "head_dim"}
        return transformers.FalconForCausalLM(transformers.FalconConfig(**settings, initializer_range=0.1)).eval()
    if model_type not in WITH_IMAGES:
        return tiny_model(model_type, **ARCHITECTURES.get(model_type, {}))
    text = {**SETTINGS, "model_type": WITH_IMAGES[model_type], "initializer_range": 0.1}
    vision = {**_VISION, "image_size": 28, "patch_size": 14}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def random_like(name, shape, spec):
    outputs, inputs = shape
    seed, levels = sum(name.encode()) + outputs, 2**spec.bits
    weight = QuantizedWeight.random(outputs, inputs, spec.inputs_per_group(inputs), seed=seed, bits=spec.bits)
    weight = replace(weight, scales=(weight.scales.float() * (30 / inputs**0.5 * 16 / levels)).to(spec.scale_dtype))
    if spec.symmetric:
        weight = replace(weight, zeros=torch.full_like(weight.zeros, levels // 2), symmetric=True)
    if spec.activation_order:
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(sum(name.encode())))
        weight = replace(weight, input_order=order.view(-1, weight.group_size).sort().values.flatten().int())
    if spec.input_bits:
        weight = replace(weight, transform=transform_for(name, inputs, spec.input_bits))
    return weight


def format_and_spec(format, group_size, **spec):
    if format in INPUT_BITS:
        return TRANSFORMED, WeightSpec(PER_CHANNEL, input_bits=INPUT_BITS[format], **spec)
    return format, WeightSpec(group_size, **spec)


def twins(folder, model_type="llama", format=GEMM, group_size=32, ordered=False, model=None, **spec):
    """A quantized checkpoint, and a dense one with the same weights under the same names.

    `format` may also be a scheme that has a format of its own.
    """
    format, spec = format_and_spec(format, group_size, activation_order=ordered, **spec)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        dense = save_tiny(folder / "dense", model or model_of(model_type))
    packed = shutil.copytree(dense, folder / "packed")
    turn = (lambda matrix: matrix.T) if model_type == "gpt2" else (lambda matrix: matrix)
    with editing_tensors(dense) as whole, editing_tensors(packed) as tensors:
        for key in [key for key, tensor in whole.items() if _BLOCK_MATRIX.fullmatch(key) and tensor.dim() == 2]:
            weight = random_like(key, turn(tensors.pop(key)).shape, spec)
            whole[key] = turn(weight.dequantize())
            tensors |= {key.removesuffix("weight") + name: part for name, part in format.pack(weight).items()}
    with editing_json(packed / "config.json") as content:
        content["quantization_config"] = format.write_config(Recipe(spec))
    return packed, dense


def typical_error(found, expected):
    """That of the median token. In 16 bits a few tokens go to another expert, and are then far off."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def by_transformers(folder, model_type="llama"):
    """Transformers' own reading, in fp32, which must use every tensor."""
    auto = transformers.AutoModelForImageTextToText if model_type in WITH_IMAGES else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"], report
    assert not report["unexpected_keys"], report
    return model
