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
from awq.hf.text.stream import special_tokens
from awq.hf.text.tokenizer import load_tokenizer

OWN_ADAPTER = "default"  # peft's name for one that lies beside the weights


@dataclass(frozen=True)
class Runnable:
    model: Any
    draft: Any
    stop_tokens: frozenset[int]
    own_adapter: str | None


def load_runnable(
    path: str, tokenizer: PreTrainedTokenizerBase, adapters: Mapping[str, str], draft_path: str | None
) -> Runnable:
    """`adapters` are folders, by the names that they get. The draft model need not be quantized."""
    draft_source = Checkpoint(draft_path) if draft_path is not None else None
    if draft_source is not None and _words(load_tokenizer(draft_source)) != _words(tokenizer):
        raise InputError(f"The draft model {draft_path} has another vocabulary than {path}. Give one of its family.")
    model: Any = AutoAWQForCausalLM.from_quantized(path, fuse_layers=False).model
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
