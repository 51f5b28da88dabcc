"""What a model is for, which decides how it is called and what its output is."""

import inspect
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from awq.checkpoint.files import POOLING, read_json
from awq.checkpoint.reader import Checkpoint
from awq.errors import InputError

# A model's other inputs beside a batch of token ids: images, say, or what an encoder reads before the decoder's ids.
Extra = Mapping[str, Tensor]
_POOLED_TOKENS = {"cls": 0, "cls_token": 0, "lasttoken": -1}


class Task(Enum):
    """Each has the hub's tag for it, and transformers' class that loads it."""

    GENERATION = "text-generation", "AutoModelForCausalLM"
    TEXT_TO_TEXT = "text2text-generation", "AutoModelForSeq2SeqLM"
    TRANSCRIPTION = "automatic-speech-recognition", "AutoModelForSpeechSeq2Seq"
    EMBEDDING = "feature-extraction", "AutoModel"
    SCORING = "text-ranking", "AutoModelForSequenceClassification"  # a reranker or a reward model
    CLASSIFICATION = "text-classification", "AutoModelForSequenceClassification"
    TAGGING = "token-classification", "AutoModelForTokenClassification"
    FILLING = "fill-mask", "AutoModelForMaskedLM"
    ANSWERING = "question-answering", "AutoModelForQuestionAnswering"

    def __init__(self, tag: str, auto_class: str) -> None:
        self.tag, self.auto_class = tag, auto_class

    @property
    def decodes(self) -> bool:
        """Whether a decoder writes tokens about what an encoder has read."""
        return self in (Task.TEXT_TO_TEXT, Task.TRANSCRIPTION)


# By how a class's name ends.
HEADS = {
    "ForSequenceClassification": Task.CLASSIFICATION,
    "ForTokenClassification": Task.TAGGING,
    "ForMaskedLM": Task.FILLING,
    "ForQuestionAnswering": Task.ANSWERING,
}


def names_trunk(class_name: str) -> bool:
    """Whether a class of transformers with this name has no head."""
    return class_name.endswith("Model") and not class_name.endswith("HeadModel")


def task_of(model: Any) -> Task:
    kind = type(model).__name__
    if task := next((task for ending, task in HEADS.items() if kind.endswith(ending)), None):
        return Task.SCORING if task is Task.CLASSIFICATION and model.config.num_labels == 1 else task
    if not model.can_generate():
        return Task.EMBEDDING if names_trunk(kind) else Task.GENERATION
    if model.config.is_encoder_decoder and not kind.endswith("ForCausalLM"):
        return Task.TEXT_TO_TEXT if model.main_input_name == "input_ids" else Task.TRANSCRIPTION
    return Task.GENERATION


def require_generation(model: Any, name: str, purpose: str) -> None:
    if (task := task_of(model)) is not Task.GENERATION:
        raise InputError(
            f"{name} holds a {type(model).__name__}, and {purpose} takes only causal language models. "
            f"To use it, `import awq` and load it with transformers' {task.auto_class}."
        )


def language_part(model: Any) -> Any:
    """An omni model holds one that reads and writes text, and others that speak."""
    return getattr(model, "thinker", model)


def other_senses(model: Any) -> list[str]:
    """What a language model takes beside text."""
    config = language_part(model).config
    parts = {"images": ("vision_config",), "sound": ("audio_config", "encoder_config")}
    return [sense for sense, keys in parts.items() if any(getattr(config, key, None) for key in keys)]


def run(model: Any, task: Task, input_ids: Tensor, extra: Extra) -> Tensor:
    """The model's output for ids [B, T].

    That is logits [B, labels] of a text, logits [B, T, ...] of each token, an embedder's hidden states [B, T, H], or
    the logits [B, 2, T] of where an answer starts and ends.
    """
    device = input_ids.device
    inputs: dict[str, Any] = {
        key: value.to(device, model.dtype if value.is_floating_point() else None) for key, value in extra.items()
    }
    if task.decodes:
        return model(decoder_input_ids=input_ids, use_cache=False, **inputs).logits
    inputs["input_ids"] = input_ids
    # Given no mask, transformers fails to build a batch's sliding window under torch 2.4. Given one, an omni model
    # looks for images, by settings that its config may lack.
    if extra or language_part(model) is model:
        inputs["attention_mask"] = torch.ones_like(input_ids)
    called = model.base_model if task is Task.EMBEDDING else model
    if task is Task.GENERATION or "use_cache" in inspect.signature(called.forward).parameters:
        inputs["use_cache"] = False
    if task is Task.EMBEDDING:
        return called(**inputs)[0]
    output = model(**inputs)
    return torch.stack([output.start_logits, output.end_logits], 1) if task is Task.ANSWERING else output.logits


def judged_task(checkpoint: Checkpoint, model: Any) -> Task:
    """An embedder that has all of a language model's weights runs as one, but its embeddings are what counts."""
    task = task_of(model)
    return Task.EMBEDDING if task is Task.GENERATION and checkpoint.has_pooling else task


def pooled_token(checkpoint: Checkpoint, model: Any) -> int | None:
    """The token whose hidden state is a text's embedding, or None if that is the mean of them all."""
    for settings in map(read_json, checkpoint.folder.glob(POOLING)):
        modes = (key.removeprefix("pooling_mode_") if value is True else str(value) for key, value in settings.items())
        return next((_POOLED_TOKENS[mode] for mode in modes if mode in _POOLED_TOKENS), None)
    return -1 if any(getattr(module, "is_causal", False) for module in model.modules()) else None
