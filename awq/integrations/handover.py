"""transformers' `from_pretrained`, in the terms of awq's loader."""

from pathlib import Path
from typing import Any

import torch

from awq.checkpoint.reader import Checkpoint
from awq.compat.arguments import sort_loading
from awq.errors import CheckpointError, InputError
from awq.hf.adapter import attach_adapter
from awq.hf.export.skipped import loaded_section
from awq.hf.load import load_model
from awq.hf.tasks import task_of
from awq.integrations.publish import Provenance
from awq.integrations.quantizer import AwqConfig, adopt

# What transformers' own classes pass to one another.
_INTERNAL = ("_from_auto", "_from_pipeline", "_fast_init", "name_or_path", "code_revision", "tqdm_class")
# What awq can't do, which is no matter while it isn't asked to.
_SWITCHES = ("ignore_mismatched_sizes", "use_kernels", "allow_all_kernels", "load_in_4bit", "load_in_8bit", "tp_plan")


def load(
    architecture: Any,
    name: str | Path | None,
    *model_args: Any,
    config: Any = None,
    generation_config: Any = None,
    device_map: Any = None,
    max_memory: Any = None,
    trust_remote_code: bool | None = None,
    output_loading_info: bool = False,
    adapter_name: str = "default",
    adapter_kwargs: dict[str, Any],
    **arguments: Any,
) -> Any:
    if name is None or model_args:
        raise InputError("awq loads an AWQ model from a folder or a hub id, and takes the other arguments by name.")
    if commit := arguments.pop("_commit_hash", None):
        arguments["revision"] = commit
    if isinstance(arguments.get("quantization_config"), AwqConfig):  # the checkpoint's own, as lm-eval passes it back
        del arguments["quantization_config"]
    if asked := [switch for switch in _SWITCHES if arguments.pop(switch, None)]:
        raise InputError(f"awq can't load an AWQ model with `{asked[0]}`. Leave it out.")
    given = {key: value for key, value in arguments.items() if value is not None and key not in _INTERNAL}
    hub, dtype, overrides = sort_loading(None, **given)
    source = Checkpoint(name, trust_remote_code=bool(trust_remote_code), **hub)
    if (settings := source.quant_config()) is None:
        raise CheckpointError(f"The config says AWQ, and {name} is not quantized. Run `awq quantize` on it first.")
    if isinstance(config, str | Path):
        config = architecture.config_class.from_pretrained(config, **hub)

    is_trunk = _asks_for_trunk(architecture, source)
    options = {"max_memory": max_memory, "architecture": None if is_trunk else architecture, "config": config}
    placement = torch.get_default_device() if device_map is None else device_map
    model: Any = load_model(source, placement, dtype or "stored", **options, **overrides)
    section = loaded_section(settings, model)
    if is_trunk and not isinstance(model.base_model, architecture):
        raise InputError(
            f"{name} holds a {type(model).__name__}, which has no {architecture.__name__} in it. Load it with "
            f"{task_of(model).auto_class}, and take the part that you need from that."
        )
    model = model.base_model if is_trunk else model
    adopt(model, section, Provenance(source))
    model.is_quantized = True
    if device_map is not None and not hasattr(model, "hf_device_map"):
        model.hf_device_map = {"": model.device}  # or `pipeline` would move it to the first GPU
    if generation_config is not None:
        model.generation_config = generation_config

    if adapter := adapter_kwargs.pop("_adapter_model_path", None):
        model.load_adapter(adapter, adapter_name=adapter_name, adapter_kwargs=adapter_kwargs)
    else:
        attach_adapter(model, source, adapter_name=adapter_name, adapter_kwargs=adapter_kwargs)
    if output_loading_info:  # anything in these would have been an error
        return model, {key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")}
    return model


def _asks_for_trunk(architecture: Any, source: Checkpoint) -> bool:
    """Whether the class is the stored model less its head, as AutoModel's is."""
    kind, stored = architecture.__name__, source.config.get("architectures")
    if architecture.can_generate() or not isinstance(stored, list) or kind in stored:
        return False
    if not kind.endswith("Model"):
        raise InputError(
            f"{source.name} has no weights for the head of a {kind}, and awq makes none up. "
            "Load it with AutoModel, and put a head of your own on that."
        )
    return True
