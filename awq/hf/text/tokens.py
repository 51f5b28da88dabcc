"""Text as a model takes it: tokenized, packed end to end and cut into samples."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from awq.corpus import Corpus
from awq.corpus.chats import Chat
from awq.corpus.documents import Document, Text
from awq.corpus.passages import chunks
from awq.errors import InputError
from awq.hf.context import context_length
from awq.hf.text.chat import ChatWriter
from awq.support.messages import get_logger

logger = get_logger(__name__)

BATCH_TOKENS = 2048
CHUNK = 2**14  # characters tokenized at a time, or up to twice as many: a tokenizer takes about 1 kB for each token
CONTEXT = 64  # characters before a chunk that are tokenized with it, since a text's first word may be spelled otherwise


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


class Encoder:
    """Turns documents into tokens. The tokenizer is loaded only if there is text."""

    def __init__(self, get_tokenizer: Callable[[], PreTrainedTokenizerBase]) -> None:
        self._get_tokenizer, self._chats = get_tokenizer, ChatWriter()
        self._saw_text = False

    def tokens(self, documents: Iterable[Document]) -> Iterator[int]:
        """End to end. Each document gives those that it would give whole."""
        return chain.from_iterable(map(self._document, documents))

    def first_tokens(self, corpus: Corpus, count: int) -> list[int]:
        """Or all, if there are fewer."""
        with closing(corpus.documents()) as documents:
            ids = list(islice(self.tokens(documents), count))
        require_some(corpus, len(ids))
        return ids

    def start(self) -> int | None:
        """The token that samples of what was encoded so far must start with, if any."""
        return start_of_text(self._get_tokenizer()) if self._saw_text else None

    def _document(self, document: Document) -> Iterable[int]:
        if isinstance(document, Chat):
            document = Text([self._chats.write(self._get_tokenizer(), document)])
        if not isinstance(document, Text):
            return document
        self._saw_text = True
        return chain.from_iterable(_encode_chunks(self._get_tokenizer(), document))


def require_some(corpus: Corpus, count: int) -> None:
    if count < 2:
        raise InputError(f"{corpus.name} holds less than two tokens. Give some pages of text.")


def _encode_chunks(tokenizer: PreTrainedTokenizerBase, text: Text) -> Iterator[list[int]]:
    context = ""
    for chunk in chunks(text.pieces, CHUNK):
        before, ids = encode(tokenizer, context) if context else [], encode(tokenizer, context + chunk)
        yield ids[len(before) :] if ids[: len(before)] == before else encode(tokenizer, chunk)  # a word was cut
        context = chunk[-CONTEXT:]


def start_of_text(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The start token, if the tokenizer adds one: such a model never saw a sample without it."""
    first = tokenizer("a")["input_ids"][:1]
    return first[0] if first == [tokenizer.bos_token_id] and first != encode(tokenizer, "a")[:1] else None


def fit_length(config: PretrainedConfig, samples: int, length: int) -> int:
    """Check the size of a request, and shorten its samples to the model's context."""
    if type(samples) is not int or type(length) is not int or samples < 1 or length < 2:
        raise InputError(f"It takes at least 1 sample of at least 2 tokens, not {samples!r} of {length!r}.")
    context = context_length(config) or length
    if context < length:
        logger.warning("The model's context is %d tokens, so samples have that many and not %d.", context, length)
    return min(context, length)


def vocabulary_size(model: PreTrainedModel) -> int:
    embedding: Any = model.get_input_embeddings()
    return getattr(embedding, "num_embeddings", None) or len(embedding.weight)


def in_vocabulary(model: PreTrainedModel, tokens: Iterable[int]) -> Iterator[int]:
    size = vocabulary_size(model)
    for token in tokens:
        if not 0 <= token < size:
            raise InputError(
                f"The token id {token} is outside the model's {size} tokens. Use the model's own tokenizer."
            )
        yield token


def check_vocabulary(model: PreTrainedModel, tokens: Iterable[int]) -> None:
    deque(in_vocabulary(model, tokens), maxlen=0)


def cut(ids: Sequence[int], length: int, start: int | None = None) -> list[list[int]]:
    """Consecutive samples that each begin with `start`, if there is one. The last may be shorter."""
    samples: list[list[int]] = []
    position = 0
    while position < len(ids):
        prefix = [] if start is None or ids[position] == start else [start]
        samples.append([*prefix, *ids[position : position + length - len(prefix)]])
        position += length - len(prefix)
    return samples


def to_batches(samples: Iterable[list[int]]) -> list[Tensor]:
    """Neighbours of one length, stacked as [samples, length]. None is padded."""
    batches: list[Tensor] = []
    for length, alike in groupby(samples, len):
        batches += torch.tensor(list(alike), dtype=torch.int64, device="cpu").split(max(1, BATCH_TOKENS // length))
    return [batch.clone() for batch in batches]
