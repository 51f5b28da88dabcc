"""Text as a model takes it: read from a file, tokenized and cut into batches."""

import io
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from awq.errors import InputError
from awq.messages import summary

logger = logging.getLogger(__name__)

BATCH_TOKENS = 2048
CHARACTERS_PER_TOKEN = 6  # a first guess at how much of a file to read
MAX_FIRST_READ = 2**20  # tokens
SPARE_TOKENS = 256  # read beyond those needed, since a cut changes the tokens just before it
STRUCTURED_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def read_tokens(path: str | Path, tokenizer: PreTrainedTokenizerBase, count: int) -> list[int]:
    """The first `count` tokens of a plain text file, as if it were tokenized whole. Reads no more than it must."""
    tokens: list[int] = []
    for text in _prefixes(path, min(count + SPARE_TOKENS, MAX_FIRST_READ) * CHARACTERS_PER_TOKEN):
        tokens = encode(tokenizer, text)
        if len(tokens) >= count + SPARE_TOKENS:
            break
    if len(tokens) < 2:
        raise InputError(f"{path} holds less than two tokens. Give a file with some pages of text.")
    return tokens[:count]


def check_file(path: str | Path) -> None:
    """Fail now, before a model is fetched, if the file doesn't start as text. A pipe can be read only once."""
    if not Path(path).is_fifo() and not Path(path).is_char_device():
        next(_prefixes(path, SPARE_TOKENS))


def _prefixes(path: str | Path, characters: int) -> Iterator[str]:
    """Ever longer beginnings of a text file, each twice the last."""
    path = Path(path).expanduser()
    if path.suffix.lower() in STRUCTURED_SUFFIXES:
        raise InputError(f"{path} is a {path.suffix} file, and awq reads plain text. Save its text as a .txt file.")
    text = ""
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as file:
            while more := file.read(max(len(text), characters)):
                if "\0" in more:
                    raise UnicodeError
                text += more
                if not text.isspace():
                    yield text
    except UnicodeError as error:
        raise InputError(f"{path} isn't UTF-8 text. Save it as plain text in UTF-8.") from error
    except OSError as error:
        raise InputError(f"Can't read {path}: {summary(error)}. Give the path of a plain text file.") from error
    if not text.strip():
        raise InputError(f"{path} is empty. Give a file with some pages of text.")


def context_length(config: PretrainedConfig) -> int | None:
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return context if isinstance(context, int) and context > 1 else None


def fit_length(config: PretrainedConfig, samples: int, length: int) -> int:
    """Check the size of a request, and shorten its samples to the model's context."""
    if type(samples) is not int or type(length) is not int or samples < 1 or length < 2:
        raise InputError(f"It takes at least 1 sample of at least 2 tokens, not {samples!r} of {length!r}.")
    context = context_length(config) or length
    if context < length:
        logger.warning("The model's context is %d tokens, so samples have that many and not %d.", context, length)
    return min(context, length)


def vocabulary_size(model: PreTrainedModel) -> int:
    return len(model.get_input_embeddings().get_parameter("weight"))


def check_vocabulary(model: PreTrainedModel, tokens: Sequence[int]) -> None:
    size = vocabulary_size(model)
    if (outside := next((token for token in tokens if not 0 <= token < size), None)) is not None:
        raise InputError(f"The token id {outside} is outside the model's {size} tokens. Use the model's own tokenizer.")


def to_batches(tokens: Sequence[int], length: int, prefix: Sequence[int] = ()) -> list[Tensor]:
    """Batches [samples, length] that each start with `prefix`. What is left over is a shorter batch: none is padded."""
    stride = length - len(prefix)
    samples = [[*prefix, *tokens[start : start + stride]] for start in range(0, len(tokens), stride)]
    whole = [sample for sample in samples if len(sample) == length]
    size = max(1, BATCH_TOKENS // length)
    batches = [whole[start : start + size] for start in range(0, len(whole), size)]
    batches += [[sample] for sample in samples if len(sample) < length]
    return [torch.tensor(batch, dtype=torch.int64, device="cpu") for batch in batches]
