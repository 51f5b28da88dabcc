"""Runs of text as an encoder or a classifier is given them: as single texts, between the tokenizer's special tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, groupby
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from awq.hf.context import context_length
from awq.hf.tasks import Task
from awq.hf.text.tokens import BATCH_TOKENS, encode
from awq.quantize.inputs.batch import Batch

LENGTHS = (32, 128, 2**30)  # of the texts that a run is cut into, in turn: queries, passages and whole documents
QUERY_TOKENS = 8
UNUSED_POSITIONS = 2  # of the context, in RoBERTa and its kin
MASKED_ONE_IN = 7
UNMASKED = -100  # transformers' label for a position that doesn't count
_FIRST, _SECOND = "a", "b"


class Framer:
    def __init__(self, model: Any, task: Task, tokenizer: PreTrainedTokenizerBase) -> None:
        self._task, self._mask = task, tokenizer.mask_token_id if task is Task.FILLING else None
        self._is_pair = task in (Task.SCORING, Task.ANSWERING) and tokenizer.sep_token_id is not None
        texts = [_FIRST, _SECOND][: 1 + self._is_pair]
        example = tokenizer(*texts, return_special_tokens_mask=True)
        types = example.get("token_type_ids") if self._is_pair else None
        self._has_types = types is not None
        # The frame's parts in order, each with its segment: a special token, or None where the next text goes.
        self._frame: list[tuple[int | None, int]] = []
        tokens = zip(example["input_ids"], example["special_tokens_mask"], types or cycle([0]), strict=False)
        for is_special, run in groupby(tokens, lambda token: token[1]):
            parts = [(token if is_special else None, segment) for token, _, segment in run]
            self._frame += parts if is_special else parts[:1]
        self._specials = {token for token, _ in self._frame if token is not None} - {*encode(tokenizer, _FIRST)}
        context = min((context_length(model.config) or LENGTHS[-1]) - UNUSED_POSITIONS, tokenizer.model_max_length)
        self._room = max(1, context - len(self._frame) - QUERY_TOKENS * self._is_pair)
        # A decoder's classifier finds a text's end by its padding token, and without one refuses a batch.
        self._is_alone = (
            task in (Task.SCORING, Task.CLASSIFICATION) and model.config.get_text_config().pad_token_id is None
        )

    def batches(self, runs: Sequence[Tensor]) -> list[Batch]:
        """From batches of runs [samples, length]. The texts of a batch are equally long, so none is padded."""
        texts, by_length = list(self._texts(runs)), defaultdict(list)
        for number, text in enumerate(texts):
            query = texts[number - number % 2 * len(texts) // 2][:QUERY_TOKENS]  # every other one is about another text
            row = self._framed(*([query] if self._is_pair else []), text)
            by_length[len(row)].append(row)
        sizes = {length: 1 if self._is_alone else max(1, BATCH_TOKENS // length) for length in by_length}
        tables = (torch.tensor(rows, device="cpu").split(sizes[length]) for length, rows in by_length.items())
        return [self._batch(*part.permute(2, 0, 1).contiguous()) for table in tables for part in table]

    def _texts(self, runs: Sequence[Tensor]) -> Iterator[list[int]]:
        rows = (row for batch in runs for row in batch.tolist())
        for row, length in zip(rows, cycle(LENGTHS)):
            row = [token for token in row if token not in self._specials]
            size = min(length, self._room, len(row))
            yield from (row[start : start + size] for start in range(0, len(row) - size + 1, size or 1) if size)

    def _framed(self, *texts: list[int]) -> list[tuple[int, int]]:
        """Each token with its segment."""
        rest = iter(texts)
        return [
            (each, segment) for token, segment in self._frame for each in (next(rest) if token is None else [token])
        ]

    def _batch(self, ids: Tensor, segments: Tensor) -> Batch:
        if self._mask is None:
            return Batch(ids.clone(), {"token_type_ids": segments.clone()} if self._has_types else {})
        is_masked = torch.arange(ids.shape[1], device="cpu") % MASKED_ONE_IN == 1
        return Batch(ids.masked_fill(is_masked, self._mask), {"labels": ids.where(is_masked, UNMASKED)})
