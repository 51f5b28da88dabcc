"""Which of transformers' classes a checkpoint's tensors belong to."""

import inspect
import re
from collections.abc import Collection
from typing import Any

import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, PretrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from awq.checkpoint.reader import Checkpoint
from awq.hf.tasks import HEADS, language_part, names_trunk

_LANGUAGE_HEAD = re.compile(r"\b(lm_head|embed_out)\.")
_OWN_CODE_CLASSES = (AutoModelForCausalLM.__name__, *(task.auto_class for task in HEADS.values()), AutoModel.__name__)


def build_model(
    checkpoint: Checkpoint, config: PretrainedConfig, architecture: Any, is_own_code: bool, **options: Any
) -> PreTrainedModel:
    """A model of the class `architecture`, or for None of the checkpoint's."""
    keys = checkpoint.tensors().keys() if checkpoint.has_weights_at_hand() else ()
    kind = architecture or (_own_code_class(config) if is_own_code else _stock_class(checkpoint, config, keys))
    if not issubclass(kind, PreTrainedModel):
        return kind.from_config(config, trust_remote_code=is_own_code, **options)
    if "add_pooling_layer" in inspect.signature(kind.__init__).parameters and keys:  # embedders are often saved without
        options["add_pooling_layer"] = any("pooler." in key for key in keys)
    model = kind._from_config(config, **options)
    if (part := language_part(model)) is not model:  # the whole can only generate
        names = ("forward", "get_input_embeddings", "get_output_embeddings")
        vars(model).update({name: getattr(part, name) for name in names})
    return model


def _stated(config: PretrainedConfig) -> str:
    names = config.architectures
    return str(names[0]) if isinstance(names, list) and names else ""


def _own_code_class(config: PretrainedConfig) -> Any:
    classes, stated = getattr(config, "auto_map", {}), f".{_stated(config)}"
    fitting = (name for name in _OWN_CODE_CLASSES if str(classes.get(name)).endswith(stated))
    return getattr(transformers, next(fitting, _OWN_CODE_CLASSES[0]))


def _stock_class(checkpoint: Checkpoint, config: PretrainedConfig, keys: Collection[str]) -> Any:
    """A language model if the tensors make one, since a config's word on it is often left over from another model."""
    name, kind = _stated(config), type(config)
    has_text_model = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    sees_images = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not config.is_encoder_decoder
    is_text_only = has_text_model and name.endswith("ForCausalLM")
    usual = AutoModelForImageTextToText if sees_images and not is_text_only else AutoModelForCausalLM
    stated = getattr(transformers, name, None)
    if not (isinstance(stated, type) and issubclass(stated, PreTrainedModel) and stated.config_class is kind):
        stated = None
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or is_encoder or not (has_text_model or sees_images):
        return stated or usual
    if name.endswith(tuple(HEADS)) or (name.endswith("ForConditionalGeneration") and not sees_images):
        return stated or usual
    is_trunk = stated is not None and names_trunk(name)
    is_tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))
    has_head = is_tied or any(_LANGUAGE_HEAD.search(key) for key in keys)
    if not has_head and (is_trunk or (keys and checkpoint.has_pooling)):
        return stated if is_trunk else AutoModel
    return usual
