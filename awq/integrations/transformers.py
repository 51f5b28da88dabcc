"""Has transformers' `from_pretrained` load AWQ checkpoints with awq's loader, and `save_pretrained` write them back.

A quantizer may swap modules, but transformers still reads the files, and fills what they lack with random numbers. So
this one hands the whole call over instead. Calls for any other model take their usual course.

This module is imported while transformers is, so it imports the rest of awq late.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import __version__
from transformers.configuration_utils import PretrainedConfig
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import auto

from awq.checkpoint.files import CONFIG, SETTINGS_KEYS, find_settings, read_json, sections
from awq.errors import CheckpointError
from awq.formats.auto_round import AUTO_ROUND
from awq.formats.compressed import OWN_GROUP
from awq.formats.config import method_of
from awq.formats.gptq import OWN_PRODUCER, producers
from awq.integrations.quantizer import AwqConfig, AwqQuantizer, HandoverError
from awq.integrations.saving import pushing_whole, saving_whole
from awq.quant.choices import AWQ, COMPRESSED_TENSORS, GPTQ

# What transformers loads each method with.
_LIBRARIES = {GPTQ: ["gptqmodel", *(["auto_gptq"] if __version__.startswith("4.") else [])], AUTO_ROUND: ["auto_round"]}


def install() -> None:
    if auto.AUTO_QUANTIZER_MAPPING.get("awq") is not AwqQuantizer:
        base: Any = PreTrainedModel
        base.from_pretrained = classmethod(_with_handover(base.from_pretrained.__func__))
        base.save_pretrained, base.push_to_hub = saving_whole(base.save_pretrained), pushing_whole(base.push_to_hub)
        auto.AUTO_QUANTIZER_MAPPING["awq"] = AwqQuantizer
        auto.AUTO_QUANTIZATION_CONFIG_MAPPING["awq"] = AwqConfig
        if __version__.startswith("4."):
            base.gradient_checkpointing_enable = _with_input_gradients(base.gradient_checkpointing_enable)


def _with_handover(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name = pretrained_model_name_or_path
        adapter = dict(kwargs.get("adapter_kwargs") or {})  # transformers 4 empties it
        if not _is_ours(name, kwargs.get("config"), kwargs.get("quantization_config")):
            try:
                return original(cls, name, *args, **kwargs)
            except HandoverError:
                pass  # loading in here would chain every later error to this one
        from awq.integrations.handover import load

        return load(cls, name, *args, **{**kwargs, "adapter_kwargs": adapter})

    return from_pretrained


def _with_input_gradients(original: Callable[..., None]) -> Callable[..., None]:
    """Reentrant checkpoints train nothing behind a frozen embedding. transformers 5 sees to that itself."""

    @functools.wraps(original)
    def gradient_checkpointing_enable(model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        if isinstance(getattr(model, "hf_quantizer", None), AwqQuantizer):
            model.enable_input_require_grads()

    return gradient_checkpointing_enable


def _is_ours(name: object, config: object, asked: object) -> bool:
    """Whether local files show a model for awq's loader.

    That includes old spellings of AWQ and GPTQ, for which transformers loads random weights. Unless a config for
    another library is `asked` for, it also includes awq's own sizes in compressed-tensors, which transformers makes
    dense or can't load, awq's own GPTQ, and the formats whose own library isn't installed.
    """
    try:
        folder = Path(str(name))
        stored = config.to_dict() if isinstance(config, PretrainedConfig) else read_json(folder / CONFIG)
        settings: Any = find_settings(stored, folder) or {}
        method, is_asked = method_of(settings), asked is not None and not isinstance(asked, AwqConfig)
        if method == COMPRESSED_TENSORS:
            return not is_asked and any(group.startswith(OWN_GROUP) for group in settings["config_groups"])
        if method in _LIBRARIES:
            is_unseen = not any(section.get(key) for section in sections(stored) for key in SETTINGS_KEYS)
            is_served = any(map(_is_installed, _LIBRARIES[method])) and OWN_PRODUCER not in producers(settings)
            return not is_asked and (is_unseen or not is_served)
        return method == AWQ and ("quant_method" in settings or "zero_point" in settings)
    except (CheckpointError, OSError, ValueError, TypeError, AttributeError, KeyError):
        return False  # whatever is wrong with it, transformers will say


def _is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or importlib.util.find_spec(package) is not None
