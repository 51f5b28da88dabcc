"""Has transformers' `from_pretrained` load AWQ checkpoints with awq's loader, and `save_pretrained` write them back.

A quantizer may swap modules, but transformers still reads the files, and fills what they lack with random numbers. So
this one hands the whole call over instead. Calls for any other model take their usual course.

This module is imported while transformers is, so it imports the rest of awq late.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import __version__
from transformers.configuration_utils import PretrainedConfig
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import auto

from awq.checkpoint.files import CONFIG, find_settings, read_json
from awq.errors import CheckpointError
from awq.formats.compressed import OWN_GROUP
from awq.integrations.quantizer import AwqConfig, AwqQuantizer, HandoverError


def install() -> None:
    if auto.AUTO_QUANTIZER_MAPPING.get("awq") is not AwqQuantizer:
        base: Any = PreTrainedModel
        base.from_pretrained = classmethod(_with_handover(base.from_pretrained.__func__))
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

    That includes old spellings of AWQ, for which transformers loads random weights. It also includes awq's own sizes in
    compressed-tensors, which transformers makes dense or can't load, unless a config for that library is `asked` for.
    """
    try:
        folder = Path(str(name))
        stored = config.to_dict() if isinstance(config, PretrainedConfig) else read_json(folder / CONFIG)
        settings: Any = find_settings(stored, folder) or {}
        if settings.get("quant_method") == "compressed-tensors":
            is_asked = asked is not None and not isinstance(asked, AwqConfig)
            return not is_asked and any(group.startswith(OWN_GROUP) for group in settings["config_groups"])
        return settings["quant_method"] == "awq" if "quant_method" in settings else "zero_point" in settings
    except (CheckpointError, OSError, ValueError, TypeError, AttributeError, KeyError):
        return False  # whatever is wrong with it, transformers will say
