"""Has transformers' `save_pretrained` and `push_to_hub` write the whole of a model that awq has loaded.

This module is imported while transformers is, so it imports the rest of awq late.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from awq.integrations.quantizer import AwqQuantizer

_UPLOADING = ("repo_id", "private", "revision", "create_pr", "tags", "commit_message", "commit_description")


def saving_whole(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_whole(model) or not (args[0] if args else kwargs.get("is_main_process", True)):
            return original(model, save_directory, *args, **kwargs)
        from awq.integrations.publish import complete

        folder, pushes = Path(save_directory), kwargs.pop("push_to_hub", False)
        uploading = {"repo_id": folder.name} | {key: kwargs.pop(key) for key in _UPLOADING if key in kwargs}
        original(model, save_directory, *args, **kwargs)
        complete(folder, model.hf_quantizer.provenance)
        if pushes:  # from a copy, since the folder may hold other things
            model.push_to_hub(**uploading, **{key: kwargs[key] for key in ("token", "max_shard_size") if key in kwargs})
        return None

    return save_pretrained


def pushing_whole(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def push_to_hub(model: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if not _is_whole(model) or args:
            return original(model, repo_id, *args, **kwargs)
        from awq.integrations.publish import upload

        uploading = {key: kwargs.pop(key) for key in (*_UPLOADING, "token") if key in kwargs}
        with TemporaryDirectory() as folder:
            model.save_pretrained(folder, **kwargs)
            return upload(Path(folder), repo_id, **uploading)

    return push_to_hub


def _is_whole(model: Any) -> bool:
    """With an adapter, transformers saves that alone."""
    is_ours = isinstance(getattr(model, "hf_quantizer", None), AwqQuantizer)
    return is_ours and not getattr(model, "_hf_peft_config_loaded", False)
