"""A model with its structure and settings but no weights."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from awq.checkpoint.files import CONFIG, GENERATION_CONFIG, SETTINGS_KEYS, read_json
from awq.checkpoint.reader import Checkpoint
from awq.errors import AWQError, CheckpointError, InputError, is_out_of_memory
from awq.hf.classes import build_model
from awq.hf.empty import empty_weights
from awq.support.messages import summary, torch_too_old

MAX_BLOCKS = 1024  # far beyond any model; more would only fill the memory with empty modules
BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")  # in `rope_parameters`; once keys of the config itself
_BLOCK_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")  # arguments of the model, not of its config


def runs_own_code(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint's own code runs: only if the user trusts it, and transformers has none for it."""
    is_known = str(checkpoint.config.get("model_type")) in CONFIG_MAPPING
    return checkpoint.trust_remote_code and "auto_map" in checkpoint.config and not is_known


def parse_config(checkpoint: Checkpoint) -> PretrainedConfig:
    if not transformers.is_torch_available():
        raise AWQError(torch_too_old(transformers.__version__, torch.__version__))
    if runs_own_code(checkpoint):
        with _blaming_config(checkpoint, CONFIG):
            return _unquantized(AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=True))
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise CheckpointError(
            f"{checkpoint.name} has the model_type {model_type!r:.80}, which transformers {transformers.__version__} "
            "doesn't know, and awq never runs a checkpoint's own code without trust_remote_code=True "
            "(--trust-remote-code). A newer transformers may know it."
        )
    with _blaming_config(checkpoint, CONFIG):
        return CONFIG_MAPPING[model_type].from_dict(_model_settings(checkpoint.config))


def stated_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type that the config gives its weights, for when they aren't at hand."""
    config = parse_config(checkpoint)
    stated = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)
    return stated if stated in (torch.float32, torch.float16) else torch.bfloat16


def build_skeleton(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    architecture: type[PreTrainedModel] | None = None,
    config: PretrainedConfig | None = None,
    **overrides: Any,
) -> PreTrainedModel:
    """The model with its parameters on the meta device. Buffers are real: checkpoints leave out computed ones.

    `architecture` and `config` replace the checkpoint's own, and `overrides` single settings of the config.
    """
    config = parse_config(checkpoint) if config is None else _unquantized(copy.deepcopy(config))
    config.name_or_path = str(checkpoint.folder) if runs_own_code(checkpoint) else checkpoint.name
    options = {key: value for key in _IMPLEMENTATIONS if (value := overrides.pop(key, None)) is not None}
    for key, value in overrides.items():
        _override(config, key, value)
    if config.model_type == "rwkv":  # or it would halve its weights as it runs, which only float16's range needs
        config.rescale_every = 0
    _set_dtype(config, None)  # given one, transformers would make it the default of every thread as it builds
    with _blaming_config(checkpoint, CONFIG), empty_weights(dtype):
        model = build_model(checkpoint, config, architecture, runs_own_code(checkpoint), **options)
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            _set_dtype(part.config, dtype)
        elif type(part).__name__.endswith("SinusoidalPositionalEmbedding"):  # these ask torch for its default by name
            part.to(dtype)
    _widen_sensitive(model, dtype)
    if (path := checkpoint.folder / GENERATION_CONFIG).is_file():
        settings = read_json(path)
        settings.pop("_from_model_config", None)  # with it, transformers 4 expects state that only its own reader sets
        with _blaming_config(checkpoint, GENERATION_CONFIG):
            model.generation_config = GenerationConfig.from_dict(settings)
    return model.eval()


def _override(config: PretrainedConfig, key: str, value: Any) -> None:
    if key in BESIDE_SCALING and "rope_theta" in (
        rope := getattr(config.get_text_config(), "rope_parameters", None) or {}
    ):
        key, value = "rope_parameters", {**rope, key: value}
    if not (sections := [section for section in (config, config.get_text_config()) if hasattr(section, key)]):
        raise InputError(f"{key!r} is neither an argument of awq nor a setting of a {config.model_type} model.")
    for section in sections:
        if isinstance(value, dict) and isinstance(inner := getattr(section, key), PretrainedConfig):
            for setting in value.items():
                _override(inner, *setting)
        elif key in ("rope_scaling", "rope_parameters") and "rope_theta" in (getattr(section, key) or ()):
            # transformers 5 keeps the base beside the scaling, and a recipe for a longer context gives only the latter.
            kept = {name: each for name, each in section.rope_parameters.items() if name in BESIDE_SCALING}
            section.rope_parameters = {"rope_type": (value or {}).get("type", "default"), **kept, **(value or {})}
        else:
            setattr(section, key, value)


def _set_dtype(config: PretrainedConfig, dtype: torch.dtype | None) -> None:
    config.dtype = dtype
    for value in vars(config).values():
        if isinstance(value, PretrainedConfig):
            _set_dtype(value, dtype)


def _widen_sensitive(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Widen the tensors that transformers keeps in fp32, such as the bias by which DeepSeek-V3 picks experts."""
    parts = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    for key, tensor in model.state_dict(keep_vars=True).items() if parts else ():
        if tensor.dtype == dtype and any(f".{part}." in f".{key}." for part in parts):
            tensor.data = tensor.data.float()


def _unquantized(config: PretrainedConfig) -> PretrainedConfig:
    for section in (config, config.get_text_config()):
        for key in SETTINGS_KEYS:
            vars(section).pop(key, None)
    return config


def _model_settings(section: dict[str, Any]) -> dict[str, Any]:
    """A copy without the quantization settings and the keys that can name code for transformers to download."""
    if any(type(count) is int and count > MAX_BLOCKS for count in map(section.get, _BLOCK_COUNTS)):
        raise ValueError(f"it has more than {MAX_BLOCKS} layers")
    if "rope_parameters" in section and transformers.__version__.startswith("4."):
        section = _with_older_rotary(section)
    return {
        key: _setting(value)
        for key, value in section.items()
        if key not in SETTINGS_KEYS and not key.endswith(("_implementation", "_implementation_internal"))
    }


def _setting(value: Any) -> Any:
    if isinstance(value, list):
        return [_setting(item) for item in value]
    if not isinstance(value, dict):
        return value
    # JSON has no infinity, so transformers 5 writes {"__float__": "Infinity"}.
    return float(value["__float__"]) if value.keys() == {"__float__"} else _model_settings(value)


def _with_older_rotary(section: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`, which 4 would silently ignore. Most families' have an older spelling."""
    rest = dict(section)
    scaling = dict(rest.pop("rope_parameters") or {})
    older = {key: scaling.pop(key) for key in BESIDE_SCALING if key in scaling}
    if scaling.get("rope_type", "default") != "default":
        older["rope_scaling"] = scaling
    model_type = str(section.get("model_type"))
    known = inspect.signature(CONFIG_MAPPING[model_type].__init__).parameters if model_type in CONFIG_MAPPING else {}
    is_plain = "rope_scaling" in older or scaling.keys() <= {"rope_type", "type"}  # not one set for each kind of layer
    if not is_plain or not older.keys() <= known.keys():
        raise CheckpointError(
            f"This {model_type} model has rotary settings that transformers 4 can't read. "
            "Run `pip install -U transformers`."
        )
    return rest | older


@contextmanager
def _blaming_config(checkpoint: Checkpoint, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's constructor can fail in any way on a wrong setting
        if isinstance(error, AWQError) or is_out_of_memory(error):
            raise
        raise CheckpointError(
            f"The {file} of {checkpoint.name} doesn't describe a language model that transformers can build "
            f"({summary(error)}). Check the file."
        ) from error
