"""A model with its structure and settings but no weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from awq.errors import AWQError, CheckpointError
from awq.messages import summary, torch_too_old
from awq.models.checkpoint import CONFIG, GENERATION_CONFIG, Checkpoint, read_json

MAX_BLOCKS = 1024  # far beyond any model; a larger count would only fill the memory with empty modules


def parse_config(checkpoint: Checkpoint) -> PretrainedConfig:
    if not transformers.is_torch_available():
        raise AWQError(torch_too_old(transformers.__version__, torch.__version__))
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise CheckpointError(
            f"{checkpoint.name} has the model_type {model_type!r}, which transformers {transformers.__version__} "
            "doesn't know, and awq never runs a checkpoint's own code. A newer transformers may know it."
        )
    if "rope_parameters" in checkpoint.config and transformers.__version__.startswith("4."):
        raise CheckpointError(
            f"{checkpoint.name} keeps its rotary settings where transformers 4 would ignore them. "
            "Run `pip install -U transformers`."
        )
    with _blaming_config(checkpoint, CONFIG):
        return CONFIG_MAPPING[model_type].from_dict(_model_settings(checkpoint.config))


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """The model with its parameters on the meta device. Buffers are real: checkpoints leave out computed ones."""
    config = parse_config(checkpoint)
    config.name_or_path = checkpoint.name
    with _blaming_config(checkpoint, CONFIG), _parameters_on_meta(), torch.random.fork_rng(devices=[]):
        if getattr(config.get_text_config(), "num_hidden_layers", 0) > MAX_BLOCKS:
            raise ValueError(f"it has more than {MAX_BLOCKS} layers")
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    if (path := checkpoint.folder / GENERATION_CONFIG).is_file():
        settings = read_json(path)
        settings.pop("_from_model_config", None)  # with it, transformers 4 expects state that only its own reader sets
        with _blaming_config(checkpoint, GENERATION_CONFIG):
            model.generation_config = GenerationConfig.from_dict(settings)
    return model.eval()


def _model_settings(section: dict[str, Any]) -> dict[str, Any]:
    """A copy without the quantization settings and the keys that can name code for transformers to download."""
    return {
        key: _model_settings(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if key != "quantization_config" and not key.endswith(("_implementation", "_implementation_internal"))
    }


@contextmanager
def _blaming_config(checkpoint: Checkpoint, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's constructor can fail in any way on a wrong setting
        raise CheckpointError(
            f"The {file} of {checkpoint.name} doesn't describe a causal language model that transformers can build "
            f"({summary(error)}). Check the file."
        ) from error


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    thread = threading.get_ident()  # the hook is global, and other threads' modules are not ours to empty

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=parameter.requires_grad)

    register: Any = nn.modules.module.register_module_parameter_registration_hook  # its annotation omits the result
    with register(to_meta):
        yield
