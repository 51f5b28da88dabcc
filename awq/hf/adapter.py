"""A LoRA adapter that comes with a checkpoint. transformers applies it on loading, so it is part of the model.

Dense weights have it merged in as they are read. Quantized ones would round it away, so there peft runs it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import is_peft_available

from awq.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from awq.checkpoint.reader import Checkpoint
from awq.checkpoint.tensors import StoredTensor, list_tensors
from awq.errors import CheckpointError
from awq.hf.names import Names
from awq.support.messages import summary

_PREFIX = "base_model.model."
# How the name of an adapter's tensor ends: its role, and the parameter that it changes.
_ENDINGS = {
    "lora_A.weight": ("a", "weight"),
    "lora_B.weight": ("b", "weight"),
    "lora_embedding_A": ("a", "weight"),
    "lora_embedding_B": ("b", "weight"),
    "lora_magnitude_vector": ("magnitude", "weight"),
    "lora_magnitude_vector.weight": ("magnitude", "weight"),
    "lora_B.bias": ("shift", "bias"),
    "base_layer.weight": ("base", "weight"),
    "base_layer.bias": ("base", "bias"),
}
_VARIANT = re.compile(r"use_.*|.*_config|alora_.*|layer_replication|target_parameters|trainable_token_indices")
_PLAIN_VARIANTS = ("use_rslora", "use_dora", "eva_config", "megatron_config", "runtime_config")
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")  # the others rewrite the base weights on loading


@dataclass(frozen=True)
class MergedTensor(StoredTensor):
    """A stored weight that is read with an adapter merged in. One of its parts is the base weight."""

    parts: Mapping[str, StoredTensor] = field(default_factory=dict)  # by role
    scale: float = 1.0
    is_transposed: bool = False  # stored as [inputs, outputs]

    def read(self) -> Tensor:
        parts = {role: part.read().float() for role, part in self.parts.items()}
        merged = parts["base"]
        if "shift" in parts:
            merged += self.scale * parts["shift"]
        if "a" in parts:
            rows = merged.T if self.is_transposed else merged
            rows += self.scale * parts["b"] @ parts["a"]
            if "magnitude" in parts:  # DoRA
                rows *= (parts["magnitude"] / rows.norm(dim=1))[:, None]
        return merged.to(self.dtype)

    def mapped(self, files: dict[Path, Tensor]) -> Tensor:
        return self.read()

    def fits(self) -> bool:
        shapes = {role: part.shape for role, part in self.parts.items()}
        wanted = dict.fromkeys(shapes.keys() & {"base", "shift"}, self.shape)
        if len(self.shape) == 2 and len(shapes.get("a", ())) == 2:
            (outputs, inputs), rank = self.shape[:: -1 if self.is_transposed else 1], shapes["a"][0]
            wanted |= {"a": (rank, inputs), "b": (outputs, rank)}
            wanted |= dict.fromkeys(shapes.keys() & {"magnitude"}, (outputs,))
        return shapes == wanted


def merged_tensors(
    checkpoint: Checkpoint, model: PreTrainedModel, stored: Mapping[str, StoredTensor]
) -> dict[str, MergedTensor]:
    """The tensors of `stored` that the adapter changes. Both are keyed by the model's names."""
    config_file, weights_file = checkpoint.adapter_files()
    config = _plain_lora(checkpoint, read_json(config_file))
    changes: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in list_tensors(weights_file).items():
        key, role = name.removeprefix(_PREFIX), "base"  # a whole tensor, as `modules_to_save` writes it
        if ending := next((ending for ending in _ENDINGS if key.endswith(f".{ending}")), None):
            role, parameter = _ENDINGS[ending]
            key = key.removesuffix(ending) + parameter
        changes[key][role] = tensor

    places = {spelling: key for key, spelling in Names(model, changes).stored.items()}
    tied = dict(model.named_parameters(remove_duplicate=False))
    transposed = {f"{name}.weight" for name, each in model.named_modules() if isinstance(each, Conv1D | nn.Embedding)}
    merged = {}
    for spelling, parts in changes.items():
        key = places.get(spelling, spelling)
        if key in tied and sum(parameter is tied[key] for parameter in tied.values()) > 1:
            raise _refusal(checkpoint, f"it changes {spelling}, which is tied to another tensor")
        if key not in stored:
            raise _refusal(checkpoint, f"it changes {spelling}, which the model doesn't store under that name")
        scale = _scale(checkpoint, config, spelling.rpartition(".")[0], changes)
        base, is_transposed = stored[key], key in transposed
        merged[key] = MergedTensor(
            base.path,
            base.start,
            base.shape,
            base.dtype,
            parts={"base": base} | parts,
            scale=scale,
            is_transposed=is_transposed,
        )
        if not merged[key].fits():
            raise _refusal(checkpoint, f"its tensors for {spelling} don't fit the shape {list(stored[key].shape)}")
    return merged


def attach_adapter(model: Any, checkpoint: Checkpoint, **options: Any) -> None:
    """Have peft run the adapter of a quantized checkpoint, if it has one."""
    if not (checkpoint.is_quantized and (files := checkpoint.adapter_files())):
        return
    _require_peft(checkpoint.name)
    model.load_adapter(str(files[0].parent), **options)


def load_adapter(model: Any, path: str, name: str) -> None:
    """Adds the adapter that peft saved in a folder, whole or with an error, and makes it the active one."""
    folder = Path(path).expanduser()
    weights = next((folder / each for each in ADAPTER_WEIGHTS if (folder / each).is_file()), None)
    if weights is None or not (folder / ADAPTER_CONFIG).is_file():
        raise CheckpointError(
            f"{path} has no {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}. Give a folder that peft saved."
        )
    settings = read_json(folder / ADAPTER_CONFIG)
    stored = sum(".lora_A." in tensor for tensor in list_tensors(weights))
    _require_peft(path)
    from peft import PeftConfig

    misfit = f"The adapter in {path} doesn't fit this model: {{}}. Give one that was trained on it."
    try:
        model.load_adapter(str(folder), adapter_name=name, peft_config=PeftConfig.from_peft_type(**settings))
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(misfit.replace("{}", summary(error))) from error
    # peft only warns of the tensors that it has no place for.
    loaded = [value for key, value in model.named_parameters() if f".lora_A.{name}." in key]
    if len(loaded) != stored:
        raise CheckpointError(misfit.replace("{}", f"it has {stored} layers, and {len(loaded)} were found"))
    if not all(value.isfinite().all() for key, value in model.named_parameters() if f".{name}." in key):
        raise CheckpointError(f"The adapter in {path} has weights that aren't finite. Train it again.")
    model.eval()


def _require_peft(owner: str) -> None:
    if not is_peft_available():
        raise CheckpointError(f"{owner} has an adapter ({ADAPTER_CONFIG}), which needs `pip install peft`.")


def _plain_lora(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, Any]:
    if str(config.get("peft_type")).upper() != "LORA":
        raise _refusal(checkpoint, f"its peft_type is {config.get('peft_type')!r:.40}, not LORA")
    if str(start := config.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS:
        raise _refusal(checkpoint, f"its init_lora_weights is {start!r:.40}")
    for key, value in config.items():
        if value and _VARIANT.fullmatch(key) and key not in _PLAIN_VARIANTS:
            raise _refusal(checkpoint, f"it sets {key}")
    return config


def _scale(
    checkpoint: Checkpoint, config: dict[str, Any], module: str, changes: Mapping[str, Mapping[str, StoredTensor]]
) -> float:
    """Alpha over the rank, or over its root. A pattern is a regular expression for the end of a module's name."""
    if (a := changes.get(f"{module}.weight", {}).get("a")) is None:
        return 1.0
    try:
        patterns = config.get("alpha_pattern") or {}
        found = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(found, config.get("lora_alpha", 8)) / (math.sqrt if config.get("use_rslora") else float)(a.shape[0])
    except (AttributeError, IndexError, TypeError, ZeroDivisionError, re.error) as error:
        raise _refusal(checkpoint, f"it gives {module} no usable alpha and rank") from error


def _refusal(checkpoint: Checkpoint, reason: str) -> CheckpointError:
    return CheckpointError(
        f"awq can't merge the adapter in {checkpoint.name}: {reason}. Merge it with peft's merge_and_unload() and give "
        f"the result, or remove {ADAPTER_CONFIG} to use the base model."
    )
