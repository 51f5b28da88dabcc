"""Calibration samples, from the user's text or written by the model itself."""

import logging
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from awq.errors import InputError
from awq.models import text
from awq.models.devices import running_dtype
from awq.models.tree import working_copy
from awq.progress import progress

logger = logging.getLogger(__name__)

CalibrationData = str | Path | Iterable[str | Sequence[int] | Tensor]

DEFAULT_SAMPLES = {"cuda": 128, "cpu": 32}
WRITING_BATCH = 32
MAX_WRITTEN_TOKENS = 2**24
SEED = 0


def from_data(
    model: PreTrainedModel,
    get_tokenizer: Callable[[], PreTrainedTokenizerBase],
    data: CalibrationData,
    samples: int,
    length: int,
) -> list[Tensor]:
    """Batches of token ids. Items are joined end to end and cut, so none is too long or too short to count."""
    if isinstance(data, str | os.PathLike):
        tokens, is_text = text.read_tokens(data, get_tokenizer(), samples * length), True
    else:
        tokens, is_text = _join(data, get_tokenizer, samples * length)
    prefix = _start_of_text(get_tokenizer()) if is_text else []
    wanted = samples * (length - len(prefix))
    del tokens[wanted:]
    text.check_vocabulary(model, [*prefix, *tokens])
    if len(tokens) < wanted:
        logger.warning("The calibration text has only %d of the %d tokens asked for.", len(tokens), wanted)
    return text.to_batches(tokens, length, prefix)


@torch.no_grad()
def self_written(model: PreTrainedModel, samples: int, length: int, device: torch.device) -> list[Tensor]:
    """Batches sampled from the model's own distribution, the same on every run. The global RNG is not touched."""
    if samples * length > MAX_WRITTEN_TOKENS:
        raise InputError(f"The model writes at most {MAX_WRITTEN_TOKENS:,} tokens. Ask for fewer or shorter samples.")
    start = _first_token(model)
    draws = torch.rand(samples, length - 1, generator=torch.Generator().manual_seed(SEED), device="cpu")
    try:
        writer = working_copy(model, device, running_dtype(model.dtype, device))
        with progress("Writing calibration text", draws.numel(), "token") as bar:
            written = [_write(writer, start, part.to(device), bar.update) for part in draws.split(WRITING_BATCH)]
    except torch.cuda.OutOfMemoryError as error:
        raise InputError(
            f"To write its own calibration text, the whole model must fit on {device}, and it doesn't. "
            "Give a text file with --calib (calib_data)."
        ) from error
    return text.to_batches(torch.cat(written).flatten().tolist(), length)


def _write(model: Any, start: int, draws: Tensor, advance: Callable[[int], object]) -> Tensor:
    """One sample for each row of uniform `draws`. After an end-of-text token it goes on, as in training."""

    def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
        cumulative = logits.softmax(-1).cumsum(-1)
        total = cumulative[:, -1:]
        if not total.isfinite().all():
            raise InputError(f"The model gives NaN in {model.dtype}, so it can't write text. Give a file with --calib.")
        chosen = torch.searchsorted(cumulative, draws[:, input_ids.shape[1] - 1, None] * total, right=True)
        advance(len(draws))
        return torch.zeros_like(logits).scatter_(1, chosen.clamp(max=logits.shape[1] - 1), 1.0)

    # Greedy search over the chosen token: `generate` knows every model's cache, but can't take a random generator.
    model.generation_config = GenerationConfig(max_new_tokens=draws.shape[1], do_sample=False, use_cache=True)
    first = torch.full((len(draws), 1), start, device=draws.device)
    return model.generate(first, attention_mask=torch.ones_like(first), logits_processor=LogitsProcessorList([choose]))


def _first_token(model: PreTrainedModel) -> int:
    size = text.vocabulary_size(model)
    for key in ("bos_token_id", "eos_token_id"):
        for config in (model.generation_config, model.config.get_text_config()):
            token = getattr(config, key, None)
            token = token[0] if isinstance(token, list) and token else token
            if isinstance(token, int) and 0 <= token < size:
                return token
    raise InputError("The model names no first or last token to start writing from. Give a text file with --calib.")


def _start_of_text(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The start token, if the tokenizer adds one: such a model never saw a sample without it."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] and first != text.encode(tokenizer, "a")[:1] else []


def _join(data: object, get_tokenizer: Callable[[], PreTrainedTokenizerBase], count: int) -> tuple[list[int], bool]:
    """At least `count` tokens if there are so many, and whether they came from text."""
    expected = "calib_data must be a text file's path, a list of strings or a list of lists of token ids"
    if not isinstance(data, Iterable) or hasattr(data, "keys"):
        raise InputError(f"{expected}, not a {type(data).__name__}.")
    tokens: list[int] = []
    is_text = False
    for item in data:
        if isinstance(item, str):
            is_text = True
            tokens += text.encode(get_tokenizer(), item + "\n\n") if item.strip() else []
        else:
            try:
                tokens += map(operator.index, item.flatten().tolist() if isinstance(item, Tensor) else item)
            except TypeError as error:
                raise InputError(f"{expected}, and it holds {item!r:.60}.") from error
        if len(tokens) >= count:
            break
    if not tokens:
        raise InputError("calib_data is empty. Give some text, or leave it out and the model writes its own.")
    return tokens, is_text
