"""Models of a real one's shape with random weights, whose values don't change how fast they run."""

import copy
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from awq.bench.integer import rotation
from awq.bench.shapes import ModelShape
from awq.checkpoint.files import CONFIG
from awq.checkpoint.writer import write_json, write_tensors
from awq.formats import COMPRESSED, GEMM
from awq.formats.plain import QuantizedWeight
from awq.hf.ends import find_ends
from awq.hf.install import install, install_ends, replace_experts
from awq.hf.tree import replace
from awq.modules.packed import PackedModule
from awq.modules.quant_linear import QuantLinear
from awq.quant.choices import GROUP_SIZES, SCHEMES, UNQUANTIZED, W4A16
from awq.quant.spec import Recipe, WeightSpec

CONTEXT = 32768  # tokens
WEIGHT_SPREAD = 0.02
MIXTURE_EMBEDDING_SPREAD = 100.0  # random layers would drown smaller ones, and then all tokens pick the same experts


def random_model(shape: ModelShape, device: torch.device, dtype: torch.dtype, scheme: str | None = None) -> Any:
    """A transformers model, dense or in a scheme. Quantized layers of one size are equal, each in its own memory."""
    config = AutoConfig.for_model(**shape.config(), max_position_embeddings=CONTEXT)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    if scheme:
        _quantize(model, shape, device, SCHEMES[scheme])
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if shape.tied and name == "lm_head.weight":
            model.lm_head.weight = model.model.embed_tokens.weight
        else:
            values = torch.ones_like(parameter, device=device)
            replace(
                model, name, nn.Parameter(values if values.dim() == 1 else values.normal_(std=WEIGHT_SPREAD), False)
            )
    if shape.experts and scheme:
        model.model.embed_tokens.weight.normal_(std=MIXTURE_EMBEDDING_SPREAD)
    return model.eval()


def save_random_model(
    shape: ModelShape, folder: Path, device: torch.device, quantized: bool = False, head_bits: int = UNQUANTIZED
) -> int:
    """Write one in bfloat16, without a tokenizer. Returns the size of its weights' files."""
    model = random_model(shape, device, torch.bfloat16, W4A16 if quantized else None)
    config = stored_config(shape, quantized)
    if head_bits != UNQUANTIZED:
        config["quantization_config"] = quantize_ends(model, shape, device, head_bits)
    folder.mkdir(parents=True)
    write_json(folder / CONFIG, config)
    tensors = model.state_dict().items()
    return write_tensors(folder, (item for item in tensors if not shape.tied or item[0] != "lm_head.weight"))


def stored_config(shape: ModelShape, quantized: bool) -> dict[str, Any]:
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[shape.model_type]
    config = shape.config() | {"architectures": [architecture], "dtype": "bfloat16", "max_position_embeddings": CONTEXT}
    if quantized:
        config["quantization_config"] = GEMM.write_config(
            Recipe(WeightSpec(_group_size(shape)), ("lm_head", "mlp.gate."))
        )
    return config


def _group_size(shape: ModelShape) -> int:
    return next(size for size in GROUP_SIZES if all(inputs % size == 0 for inputs, _ in shape.matmuls()))


def _quantize(model: Any, shape: ModelShape, device: torch.device, input_bits: int | None) -> None:
    def weight(outputs: int, inputs: int) -> QuantizedWeight:
        if input_bits is None:
            return QuantizedWeight.random(outputs, inputs, _group_size(shape), device)
        per_channel = QuantizedWeight.random(outputs, inputs, inputs, device)
        return dataclasses.replace(per_channel, transform=rotation(inputs, input_bits, device))

    if shape.experts:
        gate, down = weight(shape.experts.intermediate, shape.hidden), weight(shape.hidden, shape.experts.intermediate)
        first, *others = (name for name, module in model.named_modules() if hasattr(module, "experts"))
        replace_experts(block := model.get_submodule(first), [(gate, gate, down)] * shape.experts.total)
        for name in others:
            replace(model, name, copy.deepcopy(block))
    template = functools.cache(lambda outputs, inputs: QuantLinear(weight(outputs, inputs)))
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and name.endswith("_proj"):
            replace(model, name, copy.deepcopy(template(module.out_features, module.in_features)))


def quantize_ends(model: Any, shape: ModelShape, device: torch.device, bits: int) -> dict[str, Any]:
    """As `--head-bits` does, which also changes the format. Returns the checkpoint's settings."""
    ends, spec = find_ends(model), WeightSpec(_group_size(shape))
    weight = QuantizedWeight.random(shape.vocabulary, shape.hidden, spec.group_size, device, bits=bits)
    install(model, ends.stored, lambda name: weight, COMPRESSED)
    install_ends(model, ends, ends.stored, ends.are_tied)
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.format = COMPRESSED
    return COMPRESSED.write_config(
        Recipe(spec, overrides=dict.fromkeys(ends.stored, WeightSpec(spec.group_size, bits)))
    )
