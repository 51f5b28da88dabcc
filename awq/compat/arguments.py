"""Sorts the arguments that scripts written for AutoAWQ or transformers pass, so that none is dropped in silence."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from awq.checkpoint.reader import HUB_OPTIONS
from awq.errors import InputError
from awq.hf.devices import resolve_dtype
from awq.support.messages import get_logger

logger = get_logger(__name__)

# Each reason, and the arguments that it makes needless.
_NEEDLESS = {
    "awq has its own kernels": ("use_exllama", "use_exllama_v2", "use_ipex", "use_qbits", "experts_implementation"),
    "the cache grows to fit each call": ("max_seq_len", "max_new_tokens", "batch_size"),
    "weights are always read one at a time": ("low_cpu_mem_usage", "offload_state_dict", "disable_mmap"),
    "blocks on disk are read from the checkpoint itself": ("offload_folder", "offload_buffers"),
    "awq reads tensors alone from either kind of file, and writes safetensors": (
        "safetensors",
        "use_safetensors",
        "weights_only",
    ),
    "awq fetches just the files that it needs, and resumes": ("allow_patterns", "ignore_patterns", "resume_download"),
    "the checkpoint's own settings hold": ("quantization_config",),
    "calibration never uses the cache, and the model's own setting is saved": ("use_cache",),
    "awq tries scales and clipping ranges, and keeps those that lose least": ("duo_scaling", "apply_clip"),
    "awq sizes its own batches": ("n_parallel_calib_samples", "max_chunk_memory"),
}
_REASONS = {name: reason for reason, names in _NEEDLESS.items() for name in names}


class Loading(NamedTuple):
    hub: dict[str, Any]  # for `Checkpoint`
    dtype: torch.dtype | None
    overrides: dict[str, Any]  # of the model's config, which refuses those that it doesn't know


def say_needless(**arguments: object) -> None:
    """Warn of each argument that has no effect. None stands for one that wasn't given."""
    for name, value in arguments.items():
        if value is not None:
            logger.warning("`%s` has no effect: %s.", name, _REASONS[name])


def sort_loading(download_kwargs: Mapping[str, Any] | None, **arguments: Any) -> Loading:
    if not isinstance(download_kwargs, Mapping | None):
        raise InputError(f"download_kwargs must be a dictionary, such as {{'revision': ...}}, not {download_kwargs!r}.")
    arguments = {**arguments, **(download_kwargs or {})}
    if token := arguments.pop("use_auth_token", None):
        arguments["token"] = token
    say_needless(**{name: arguments.pop(name) for name in _REASONS if name in arguments and name != "use_cache"})
    dtypes = {resolve_dtype(arguments.pop(name, None)) for name in ("dtype", "torch_dtype")} - {None}
    if len(dtypes) > 1:
        raise InputError("`dtype` and `torch_dtype` are one setting, and they differ. Give one.")
    hub = {name: arguments.pop(name) for name in (*HUB_OPTIONS, "subfolder") if name in arguments}
    if unknown := [name for name in download_kwargs or () if name in arguments]:
        raise InputError(f"download_kwargs has no option {unknown[0]!r}. It takes {', '.join(HUB_OPTIONS)}.")
    return Loading(
        {name: value for name, value in hub.items() if value is not None}, next(iter(dtypes), None), arguments
    )
