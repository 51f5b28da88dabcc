"""Saving: a standard AWQ GEMM checkpoint in safetensors."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from awq.config import QuantConfig
from awq.errors import InputError
from awq.models.checkpoint import CONFIG, GENERATION_CONFIG, INDEX_SUFFIX, SAFETENSORS, Checkpoint
from awq.models.output import Output

SIZE_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


def save_model(
    model: PreTrainedModel,
    config: dict[str, Any],
    source: Checkpoint,
    tokenizer: PreTrainedTokenizerBase | None,
    output: Output,
    shard_size: int | str,
) -> None:
    """Write the model with `config` as its config.json. With no tokenizer, the source's files are copied."""
    shards = _split(_distinct_tensors(model), _parse_size(shard_size))
    with output.staged() as folder:
        _write_json(folder / CONFIG, config)
        # Not save_pretrained, which refuses harmless settings that many published models have.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
        _write_shards(folder, shards)
        if tokenizer is None:
            source.copy_tokenizer(folder)
        else:
            _write_tokenizer(folder, tokenizer)


def checkpoint_config(
    model: PreTrainedModel, source: Checkpoint, as_loaded: dict[str, Any], quant_config: QuantConfig
) -> dict[str, Any]:
    """The source's own config.json, with what changed since loading.

    Writing the parsed config would respell it for this release of transformers, and older ones misread that.
    """
    config = dict(source.config)
    config.update({key: value for key, value in model.config.to_dict().items() if value != as_loaded.get(key)})
    for key in [key for key in ("dtype", "torch_dtype") if key in config] or ["torch_dtype"]:
        config[key] = str(model.dtype).removeprefix("torch.")
    config.pop("auto_map", None)  # it names code files, which are not copied
    config["quantization_config"] = quant_config.to_checkpoint()
    return config


def _distinct_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The state dict, with tied weights under their first name only."""
    repeats = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    return {name: tensor for name, tensor in model.state_dict().items() if name not in repeats}


def _parse_size(size: int | str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([A-Z]*)\s*", str(size).upper())
    if not match or match[2] not in SIZE_UNITS or float(match[1]) == 0:
        raise InputError(f"shard_size must be a number of bytes or a size such as '5GB', not {size!r}.")
    return int(float(match[1]) * SIZE_UNITS[match[2]])


def _split(tensors: dict[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = []
    room = -1
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = limit
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _write_shards(folder: Path, shards: list[dict[str, Tensor]]) -> None:
    count = len(shards)
    names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    files = dict(zip(names if count > 1 else [SAFETENSORS], shards, strict=True))
    for name, shard in files.items():
        tensors = {key: tensor.cpu().contiguous() for key, tensor in shard.items()}
        save_file(tensors, folder / name, metadata={"format": "pt"})
        shutil.copymode(folder / CONFIG, folder / name)  # safetensors makes its files private
    if count > 1:
        total_size = sum(tensor.nbytes for shard in shards for tensor in shard.values())
        weight_map = {key: name for name, shard in files.items() for key in shard}
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        _write_json(folder / (SAFETENSORS + INDEX_SUFFIX), index)


def _write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library reports a full disk as a plain Exception
        raise OSError(error) from error


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
