"""The models that the engine runs, and how to tell that a model is still one of them."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from awq.errors import KernelError
from awq.modules.linear import QuantLinear
from awq.ops import cuda_support

CUDA_HEAD_SIZES = range(32, 257, 8)
ACTIVATIONS = {  # by class name; None where no kernel fuses it with the product
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "GELUActivation": None,
}
_ROLES = {  # how a module's name ends, and how the name of its class in transformers may
    "norm": "RMSNorm",
    "self_attn": "Attention",
    "mlp": "MLP",
    "embed_tokens": "ScaledWordEmbedding",
    "rotary_emb": "RotaryEmbedding",
    "rotary_emb_local": "RotaryEmbedding",
    "model": "Model",
}


class UnsupportedError(Exception):
    """Why a model or a call goes to transformers' loop. It never reaches the user as an exception."""


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    windows: Literal["never", "always", "by layer type"] = "never"
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    scales_embeddings: bool = False  # by the root of the hidden size
    norms_heads: bool = False  # each query and key, before the rotation
    norms_outputs: bool = False  # of attention and the MLP, before they join the residual
    caps_scores: bool = False
    caps_logits: bool = False


_GEMMA: dict[str, Any] = {"norm_offset": 1.0, "scales_embeddings": True}
_GEMMA_2: dict[str, Any] = {**_GEMMA, "windows": "by layer type", "norms_outputs": True, "caps_logits": True}
FAMILIES = {
    "llama": Family(),
    "mistral": Family(windows="always"),
    "qwen2": Family(windows="by layer type"),
    "qwen3": Family(windows="by layer type", norms_heads=True),
    "gemma": Family(**_GEMMA),
    "gemma2": Family(**_GEMMA_2, caps_scores=True),
    "gemma3_text": Family(**_GEMMA_2, norms_heads=True),
    "phi3": Family(qkv=("qkv_proj",), gate_up=("gate_up_proj",), activation="activation_fn", windows="always"),
}


def family_of(model: Any) -> Family:
    """Raises UnsupportedError unless the engine would compute what the model's own `forward` does."""
    config = model.config
    if config.model_type not in FAMILIES:
        raise UnsupportedError(f"the engine has no decoder for {config.model_type} models")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise UnsupportedError("the model's attention isn't causal")
    if any(_global_hooks()):
        raise UnsupportedError("a forward hook is set on all modules")
    if patched := sorted(vars(model).keys() & {"generate", "prepare_inputs_for_generation"}):
        raise UnsupportedError(f"the model has its own {patched[0]}")
    package = f"transformers.models.{config.model_type.removesuffix('_text')}."
    for name, module in model.named_modules(remove_duplicate=False):
        if not _is_stock(name, module, package):
            raise UnsupportedError(f"the engine doesn't know {name or 'the model'}, a {type(module).__name__}")
        if _is_intercepted(module):
            raise UnsupportedError(f"{name or 'the model'} has a hook or a replaced forward")
        if module.training and not isinstance(module, QuantLinear):
            raise UnsupportedError("the model is in training mode (call `.eval()`)")
    _check_placement(model)
    return FAMILIES[config.model_type]


def fingerprint(model: nn.Module) -> list[object]:
    """Changes with the model's settings, modules, hooks and tensors, and with any write that torch counts."""
    marks: list[object] = [repr(vars(model.config)), *vars(model), *_global_hooks()]
    pending: list[Any] = [model]
    while pending:  # not `modules()`, which builds names: this runs before every call
        module = pending.pop()
        pending += (child for child in module._modules.values() if child is not None)
        marks += (id(module), type(module), module.training, _is_intercepted(module))
        if vars(module).get("rope_type") in ("dynamic", "longrope"):  # these rewrite their own buffers
            continue
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                marks += (tensor.data_ptr(), tensor.is_inference() or tensor._version)
    return marks


def _global_hooks() -> tuple[int, int]:
    return len(nn.modules.module._global_forward_hooks), len(nn.modules.module._global_forward_pre_hooks)


def _is_stock(name: str, module: nn.Module, package: str) -> bool:
    kind = type(module)
    if name.endswith(("_proj", "lm_head")):
        return kind in (QuantLinear, nn.Linear)
    if name.endswith(("act_fn", "activation_fn")):
        return kind.__name__ in ACTIVATIONS and kind.__module__.startswith(("torch.", "transformers."))
    for ending, plain in (("embed_tokens", nn.Embedding), ("layers", nn.ModuleList), ("dropout", nn.Dropout)):
        if name.endswith(ending) and kind is plain:
            return True
    role = next((role for ending, role in _ROLES.items() if name.endswith(ending)), "DecoderLayer")
    return kind.__module__.startswith(package) and kind.__name__.endswith(role if name else "ForCausalLM")


def _is_intercepted(module: nn.Module) -> bool:
    # transformers leaves idle hooks, or the original method, on a module whose outputs it has once recorded.
    if "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward:
        return True
    if not (getattr(type(module).forward, "__module__", None) or "").startswith(("torch.", "transformers.", "awq.")):
        return True
    if not module._forward_hooks and not module._forward_pre_hooks:
        return False
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def _check_placement(model: Any) -> None:
    device, dtype = model.device, model.dtype
    if any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
        raise UnsupportedError("the model is on several devices")
    if any(parameter.dtype != dtype for parameter in model.parameters() if parameter.dim() > 1):
        raise UnsupportedError("the model's layers have several dtypes")
    if dtype not in (torch.float16, torch.bfloat16) and (dtype, device.type) != (torch.float32, "cpu"):
        raise UnsupportedError(f"the engine has no kernels for {dtype} on {device.type}")
    if device.type == "cpu":
        return
    try:
        code = cuda_support.device_code(device)
    except KernelError as error:
        raise UnsupportedError(str(error).rstrip(".")) from None
    if dtype is torch.bfloat16 and code == "75":
        raise UnsupportedError("Turing's tensor cores have no bf16")
    if (size := model.model.layers[0].self_attn.head_dim) not in CUDA_HEAD_SIZES:
        raise UnsupportedError(f"the GPU's attention takes heads of 32 to 256 in steps of 8, not {size}")
