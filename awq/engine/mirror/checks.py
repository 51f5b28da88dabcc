"""Whether the engine computes what a transformers model does, and whether that model has changed."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from awq.engine.mirror.families import FAMILIES, VISION_FAMILIES, Family
from awq.engine.mirror.lora import base_of, is_lora, is_plain
from awq.errors import KernelError
from awq.hf.activations import kernel_activation
from awq.hf.experts import can_replace_experts
from awq.hf.grouped_blocks import GroupedBlock
from awq.hf.stacking import stacking_of
from awq.hf.tree import is_within
from awq.modules.embedding import QuantEmbedding, TiedHead
from awq.modules.experts import QuantExperts
from awq.modules.narrow import NarrowEmbedding, NarrowLinear
from awq.modules.quant_linear import QuantLinear
from awq.ops import cuda_support

CUDA_HEAD_SIZES = range(32, 257, 8)
_IN_ADAPTER = "_proj.lora_"  # in the name of each module that is part of one
# The attributes of a module that the engine follows.
_WATCHED = ("training", "forward", "top_k", "norm_topk_prob", "use_rope", "embedding_multiplier", "residual_multiplier")
_LANGUAGE_MODEL = "model.language_model"  # in a model that also sees images
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration")
_LIBRARIES = ("torch.", "transformers.", "peft.", "awq.")
# By how a module's name ends: how the name of its class in transformers may end.
_ROLES: dict[str, str | tuple[str, ...]] = {
    "norm": "RMSNorm",
    "self_attn": "Attention",
    "mlp": ("MLP", "SparseMoeBlock"),
    "block_sparse_moe": "SparseMoeBlock",
    ".gate": "TopKRouter",
    "router": "TopKRouter",
    "experts": "Experts",
    "shared_expert": "MLP",
    "embed_tokens": "ScaledWordEmbedding",
    "rotary_emb": "RotaryEmbedding",
    "rotary_emb_local": "RotaryEmbedding",
    "model": "Model",
}
# By how a module's name ends: the classes from outside transformers that it may have.
_PLAIN = {
    "embed_tokens": (nn.Embedding, NarrowEmbedding, QuantEmbedding),
    "layers": (nn.ModuleList,),
    "dropout": (nn.Dropout,),
    "experts": (QuantExperts,),
}


class UnsupportedError(Exception):
    """Why a model or a call goes to transformers' loop. It never reaches the user as an exception."""


def family_of(model: Any) -> Family:
    """The model's family. Raises UnsupportedError unless the engine would compute what its `forward` does."""
    family, config = _look_up(model.config), model.config.get_text_config()
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise UnsupportedError("the model's attention isn't causal")
    if family.windows == "by layer type" and not hasattr(config, "layer_types") and config.sliding_window:
        raise UnsupportedError("this transformers leaves it to the attention kernel which layers have a window")
    if any(tensor.device != model.device for tensor in (*model.parameters(), *model.buffers())):
        raise UnsupportedError("the model is on several devices")
    if any(_global_hooks()):
        raise UnsupportedError("a forward hook is set on all modules")
    if patched := sorted(vars(model).keys() & {"generate", "prepare_inputs_for_generation"}):
        raise UnsupportedError(f"the model has its own {patched[0]}")
    kinds = _kind(model.config), _kind(config), *family.borrows_from
    packages = tuple(f"transformers.models.{kind.removesuffix('_text')}." for kind in kinds)
    for name, module in _text_modules(model):
        if is_lora(module) and not (name.endswith("_proj") and is_plain(module)):
            raise UnsupportedError(f"{name} has an adapter that is merged, or isn't plain LoRA on a block's layer")
        if not _is_stock(name, module, packages):
            raise UnsupportedError(f"the engine doesn't know {name or 'the model'}, a {type(module).__name__}")
        if _is_intercepted(module):
            raise UnsupportedError(f"{name or 'the model'} has a hook or a replaced forward")
        if hasattr(module, "experts") and not (type(module.experts) is QuantExperts or _has_dense_stacks(module)):
            raise UnsupportedError(f"the experts of {name} can't run as one op")
        # peft leaves its new modules in training mode, which matters only to a dropout.
        ignores_mode = isinstance(module, QuantLinear | QuantExperts) or is_lora(module) or _IN_ADAPTER in name
        if module.training and (not ignores_mode or isinstance(module, nn.Dropout)):
            raise UnsupportedError("the model is in training mode (call `.eval()`)")
    if family.has_multipliers:
        _check_multipliers(model)
    _check_placement(model)
    return family


def trunk_of(model: Any) -> Any:
    """The module that has the embedding and the blocks, in a model that `family_of` knows."""
    return model.get_submodule(_LANGUAGE_MODEL) if _kind(model.config) in VISION_FAMILIES else model.model


def fingerprint(model: nn.Module) -> list[object]:
    """A value that changes with the model's settings, modules, hooks and tensors, and with writes that torch counts."""
    marks: list[object] = [_settings(model.config), *vars(model), *_global_hooks()]
    pending: list[Any] = [model]
    while pending:  # not `modules()`, which builds names: this runs before every call
        if (module := pending.pop()) is None:
            continue
        own, kind = vars(module), type(module)
        pending += own["_modules"].values()
        marks += (id(module), kind, kind.forward, *map(own.get, _WATCHED), *own.get("merged_adapters", ()))
        marks += (*own["_forward_hooks"], *own["_forward_pre_hooks"])
        if own.get("rope_type") in ("dynamic", "longrope"):  # these rewrite their own buffers
            continue
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if tensor is not None:
                marks += (tensor.data_ptr(), tensor.is_inference() or tensor._version)
    return marks


def _kind(config: Any) -> str:
    return type(config).model_type  # in transformers 4, a text config takes the name of the whole from a flat file


def _look_up(config: Any) -> Family:
    if (kind := _kind(config)) in FAMILIES:
        return FAMILIES[kind]
    if kind not in VISION_FAMILIES:
        raise UnsupportedError(f"the engine has no decoder for {config.model_type} models")
    if (text_kind := _kind(config.get_text_config())) not in VISION_FAMILIES[kind]:
        raise UnsupportedError(f"the engine has no decoder for {text_kind} within {kind} models")
    return VISION_FAMILIES[kind][text_kind]


def _text_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """The modules that a text passes through, by name. A vision tower may be anything."""
    sees_images = _kind(model.config) in VISION_FAMILIES
    for name, module in model.named_modules(remove_duplicate=False):
        if not (sees_images and name.startswith("model.")) or is_within(name, _LANGUAGE_MODEL):
            yield name, module


def _settings(config: Any) -> str:
    """Not the config's own `repr`, which builds a default config to compare itself with."""
    items = vars(config).items()
    return repr({key: _settings(value) if isinstance(value, PretrainedConfig) else value for key, value in items})


def _global_hooks() -> tuple[int, int]:
    return len(nn.modules.module._global_forward_hooks), len(nn.modules.module._global_forward_pre_hooks)


def _is_stock(name: str, module: nn.Module, packages: tuple[str, ...]) -> bool:
    kind = type(module).__bases__[-1] if isinstance(module, GroupedBlock) else type(base_of(module))
    if _IN_ADAPTER in name:
        return kind.__module__.startswith("torch.nn.")
    if name.endswith(("_proj", "_proj.base_layer", "lm_head")):
        return kind in (QuantLinear, nn.Linear, NarrowLinear, TiedHead)
    if name.endswith(("act_fn", "activation_fn")):
        is_exact_gelu = kind.__name__ == "GELUActivation" and kind.__module__.startswith("transformers.")
        return is_exact_gelu or kernel_activation(module) is not None
    if name.endswith("gate") and kind is nn.Linear:
        return module.bias is None
    for ending, plain in _PLAIN.items():
        if name.endswith(ending) and kind in plain:
            return True
    role = next((role for ending, role in _ROLES.items() if name.endswith(ending)), "DecoderLayer")
    return kind.__module__.startswith(packages) and kind.__name__.endswith(role if name else _GENERATORS)


def _has_dense_stacks(block: nn.Module) -> bool:
    stacking = stacking_of(block.experts)
    is_usual = stacking is not None and not (stacking.transposed or stacking.is_interleaved or stacking.biases)
    return is_usual and can_replace_experts(block)


def _is_intercepted(module: nn.Module) -> bool:
    # transformers leaves idle hooks, or the original method, on a module whose outputs it has once recorded.
    if "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward:
        return True
    if not (getattr(type(module).forward, "__module__", None) or "").startswith(_LIBRARIES):
        return True
    if not module._forward_hooks and not module._forward_pre_hooks:
        return False
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def _check_multipliers(model: Any) -> None:
    residual = {layer.residual_multiplier for layer in trunk_of(model).layers}
    if len(residual) > 1 or min(*residual, model.config.logits_scaling) <= 0:
        raise UnsupportedError("the model's multipliers differ from block to block, or aren't above 0")


def _check_placement(model: Any) -> None:
    device, dtype = model.device, model.dtype
    narrow = NarrowEmbedding | NarrowLinear
    layers = [each for name, each in _text_modules(model) if not isinstance(each, narrow) and _IN_ADAPTER not in name]
    if any(weight.dtype != dtype for layer in layers for weight in layer.parameters(False) if weight.dim() > 1):
        raise UnsupportedError("the model's layers have several dtypes")
    if dtype not in (torch.float16, torch.bfloat16) and (dtype, device.type) != (torch.float32, "cpu"):
        raise UnsupportedError(f"the engine has no kernels for {dtype} on {device.type}")
    if device.type == "cpu":
        return
    try:
        cuda_support.extension(device, dtype)
    except KernelError as error:
        raise UnsupportedError(str(error).rstrip(".")) from None
    if (size := trunk_of(model).layers[0].self_attn.head_dim) not in CUDA_HEAD_SIZES:
        raise UnsupportedError(f"the GPU's attention takes heads of 32 to 256 in steps of 8, not {size}")
