"""The config.json of a checkpoint that is being written: the source's own, with what has changed since.

Writing the parsed config would respell it for this release of transformers, and older ones misread that.
"""

import copy
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from awq.checkpoint.files import SETTINGS_KEYS, sections
from awq.checkpoint.reader import Checkpoint
from awq.hf.skeleton import BESIDE_SCALING, build_skeleton

_DTYPE_KEYS = ("dtype", "torch_dtype")
_NOT_SETTINGS = (*SETTINGS_KEYS, *_DTYPE_KEYS, "transformers_version")


def source_config(source: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    """The source's config.json, without its quantization settings."""
    config = copy.deepcopy(source.config)
    for section in sections(config):
        for key in SETTINGS_KEYS:
            section.pop(key, None)
    for key in [key for key in _DTYPE_KEYS if key in config] or ["torch_dtype"]:
        config[key] = str(dtype).removeprefix("torch.")
    return config


def current_config(model: PreTrainedModel, source: Checkpoint, dtype: torch.dtype) -> dict[str, Any]:
    """The source's config.json, with the settings that were given on loading or edited since."""
    config = source_config(source, dtype)
    _update(config, build_skeleton(source, dtype).config, model.config)  # a constructor may edit its config too
    return config


def _update(section: dict[str, Any], before: PretrainedConfig, after: PretrainedConfig) -> None:
    old, new = before.to_dict(), after.to_dict()
    changed = [key for key in new if key not in _NOT_SETTINGS and key[0] != "_" and new[key] != old.get(key)]
    for key in changed:
        if isinstance(getattr(before, key, None), PretrainedConfig) and isinstance(section.get(key), dict):
            _update(section[key], getattr(before, key), getattr(after, key))
        elif not isinstance(getattr(before, key, None), PretrainedConfig) or _differ(old[key], new[key]):
            aliases = [alias for alias, name in after.attribute_map.items() if name == key and alias in section]
            section.update(dict.fromkeys((key, *aliases), new[key]))
    if "rope_parameters" in changed:
        _respell_rotary(section)
    elif "rope_parameters" in section and not {"rope_scaling", *BESIDE_SCALING}.isdisjoint(changed):
        del section["rope_parameters"]  # under transformers 4, which read it into the older keys
        section.update({key: new[key] for key in ("rope_scaling", *BESIDE_SCALING) if key in new})


def _differ(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return any(value != old.get(key) for key, value in new.items() if key not in _NOT_SETTINGS)


def _respell_rotary(section: dict[str, Any]) -> None:
    """Where the source has the older keys, they win over `rope_parameters`, so they must say the same."""
    if not {"rope_scaling", "rope_theta"} & section.keys():
        return
    scaling = dict(section["rope_parameters"] or {})
    if any(isinstance(value, dict) for value in scaling.values()):  # one for each type of layer, which they can't hold
        section.pop("rope_scaling", None)
        return
    del section["rope_parameters"]
    section.update({key: scaling.pop(key) for key in BESIDE_SCALING if key in scaling})
    section["rope_scaling"] = None if scaling.get("rope_type", scaling.get("type", "default")) == "default" else scaling
