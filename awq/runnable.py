"""A model as `awq generate`, `awq chat` and `awq serve` load it: with its tokenizer, adapters and draft model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from awq.auto import AutoAWQForCausalLM
from awq.checkpoint.reader import Checkpoint
from awq.errors import InputError
from awq.hf.adapter import load_adapter
from awq.hf.load import load_model
from awq.hf.tasks import require_generation
from awq.hf.text.stream import special_tokens
from awq.hf.text.tokenizer import load_tokenizer
from awq.support.messages import get_logger

logger = get_logger(__name__)

OWN_ADAPTER = "default"  # peft's name for one that lies beside the weights


@dataclass(frozen=True)
class Runnable:
    model: Any
    draft: Any
    stop_tokens: frozenset[int]
    own_adapter: str | None


def load_runnable(
    source: Checkpoint, tokenizer: PreTrainedTokenizerBase, adapters: Mapping[str, str], draft_path: str | None
) -> Runnable:
    """`adapters` are folders, by the names that they get. Neither model need be quantized."""
    draft_source = None if draft_path is None else Checkpoint(draft_path, trust_remote_code=source.trust_remote_code)
    if draft_source is not None and _words(load_tokenizer(draft_source)) != _words(tokenizer):
        raise InputError(f"{draft_path} has another vocabulary than {source.name}. Give a draft model of its family.")
    if not source.is_quantized:
        logger.info("%s isn't quantized, so it runs with its full weights.", source.name)
    model: Any = AutoAWQForCausalLM(load_model(source, "auto", "fastest"), source).model
    require_generation(model, source.name, "this command")
    own_adapter = OWN_ADAPTER if OWN_ADAPTER in getattr(model, "peft_config", ()) else None
    for name, folder in adapters.items():
        load_adapter(model, folder, name)
    draft = draft_source and load_model(draft_source, model.device, model.dtype)
    # Some chat models name the token that ends a turn only in their tokenizer.
    stops = [
        torch.tensor(ids).flatten()
        for ids in (model.generation_config.eos_token_id, tokenizer.eos_token_id)
        if ids is not None
    ]
    return Runnable(model, draft, frozenset(int(token) for ids in stops for token in ids), own_adapter)


def _words(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """Without the added tokens, in which the models of a family often differ."""
    added = tokenizer.added_tokens_decoder.keys() | special_tokens(tokenizer)
    return {word: token for word, token in tokenizer.get_vocab().items() if token not in added}
