"""All that a model's GGUF file holds but its weights' values. It is settled before any work."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from awq.checkpoint.card import inherited, read_card
from awq.checkpoint.files import CARD
from awq.checkpoint.origin import hub_id_of, public_name
from awq.checkpoint.reader import Checkpoint
from awq.errors import InputError
from awq.gguf.families import WITH_VISION, family_of
from awq.gguf.hyperparameters import hyperparameters
from awq.gguf.slots import Slot, find_slots
from awq.gguf.vocabulary import vocabulary
from awq.hf.ends import FALSELY_TIED, find_ends
from awq.hf.tasks import Task, task_of
from awq.hf.text.tokenizer import load_tokenizer
from awq.hf.weights import Weights
from awq.support.messages import get_logger, listing

logger = get_logger(__name__)

# llama.cpp treats some tokens differently if a model's name holds one of these.
MEANINGFUL_NAMES = re.compile(r"(phi)-?(3)|(modern)-(bert)", re.IGNORECASE)
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
LICENCE = {"license": "license", "license.name": "license_name", "license.link": "license_link"}


@dataclass(frozen=True)
class Description:
    architecture: str
    metadata: dict[str, Any]
    slots: list[Slot]
    constants: dict[str, Tensor]  # further tensors, in fp32
    warnings: list[str]  # where llama.cpp will differ from transformers, and what the file leaves out

    def setting(self, key: str, default: int = 0) -> int:
        return self.metadata.get(f"{self.architecture}.{key}", default)


def describe(checkpoint: Checkpoint, model: PreTrainedModel) -> Description:
    """The model may be a skeleton."""
    if task_of(model) is not Task.GENERATION:
        raise InputError(
            f"awq writes only causal language models as GGUF, not a {type(model).__name__}. Give a folder."
        )
    family = family_of(model.config)
    slots = find_slots(model, family)
    settings = hyperparameters(model, family, slots)
    tokens = vocabulary(load_tokenizer(checkpoint), slots[0].shape[0], model.generation_config)
    name = public_name(checkpoint.name).rpartition("/")[2]
    if not tokens.strips_like_phi3:
        name = MEANINGFUL_NAMES.sub(lambda match: " ".join(filter(None, match.groups())), name)
    elif not re.search("phi-?3", name, re.IGNORECASE):
        name += " (Phi-3)"
    general = {"name": name, **_origin(checkpoint), **_sampling(model.generation_config)}
    sections = {"general": general, family.architecture: settings.values, "tokenizer": tokens.values}
    metadata = {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}
    warnings = settings.warnings + tokens.warnings
    if model.config.model_type in WITH_VISION:
        warnings.append(
            "The file holds the language model alone. For images, give llama.cpp the original's mmproj file beside it."
        )
    return Description(family.architecture, metadata, slots, settings.constants, warnings)


def check_weights(description: Description, model: PreTrainedModel, weights: Weights) -> None:
    """A checkpoint may hold more than its config describes."""
    head, placed = find_ends(model).head, {key for slot in description.slots for key in slot.keys}
    if f"{head}.weight" not in placed and (head in weights.layers or f"{head}.weight" in weights.keys()):  # noqa: SIM118
        raise InputError(FALSELY_TIED)
    if weights.carried:
        logger.warning("The file leaves out %s, which the model doesn't run.", listing(weights.carried))


def _origin(checkpoint: Checkpoint) -> dict[str, Any]:
    checkpoint.files.fetch(CARD)
    card = inherited(read_card(checkpoint.folder / CARD))
    stated = {key: card[theirs] for key, theirs in LICENCE.items() if theirs in card}
    found: dict[str, Any] = {key: each if isinstance(each, str) else ", ".join(each) for key, each in stated.items()}
    if not checkpoint.is_quantized and (hub_id := hub_id_of(checkpoint.name)):
        found |= {"base_model.count": 1, "base_model.0.repo_url": f"https://huggingface.co/{hub_id}"}
    return found


def _sampling(generation: GenerationConfig) -> dict[str, int | float]:
    """What the model's authors recommend, which llama.cpp takes as its defaults."""
    stated = generation.to_diff_dict() if generation.do_sample else {}
    found = {key: value for key, name in SAMPLING.items() if isinstance(value := stated.get(name), int | float)}
    return {f"sampling.{key}": max(0, int(value)) if key == "top_k" else float(value) for key, value in found.items()}
