"""A step's pieces, packed end to end and run through a decoder and its cache."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from awq.engine.cache import KVCache
from awq.engine.model import Decoder, ForwardBatch, Observer
from awq.engine.pages import pages_for
from awq.engine.recording import Variant, make_recordings
from awq.engine.request import Request
from awq.engine.sequence import Piece, TokenSequence
from awq.engine.transfer import upload
from awq.ops.kv_cache import PAGE_SLOTS

CHUNK_TOKENS = {"cuda": 2048, "cpu": 512}  # of prompts, in one step
SHORT_PIECE = 16  # tokens; if no piece is longer, each token attends as if it were decoded, so one recording serves all
NO_ADAPTER = NO_SLOT = -1


class Pass(NamedTuple):
    """What a step has computed. It lasts until the runner's next."""

    hidden: Tensor  # the head's input for each piece's outputs in turn
    text: Tensor  # the cache's tokens
    pages: Tensor  # the pieces' page tables, end to end
    text_starts: list[int]  # each piece's first virtual slot


class _PassInputs(NamedTuple):
    """A pass's indices, which are all views of `words`, and its embeddings."""

    words: Tensor
    embedded: Tensor
    ids: Tensor
    sources: Tensor  # each token's place among the sampler's last tokens followed by the ids
    wanted: Tensor  # the rows whose outputs are
    batch: ForwardBatch


class Runner:
    """Has a cache, and the passes that were recorded on it. `latest` is where the sampler leaves its tokens."""

    def __init__(
        self,
        decoder: Decoder,
        latest: Tensor,
        kv_bits: int | None = None,
        balances: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        self.decoder, self._latest = decoder, latest
        self.cache = KVCache(decoder.layout(kv_bits), decoder.device, balances)
        self._adapters = {None: NO_ADAPTER} | {name: index for index, name in enumerate(decoder.weights.adapters)}
        self._inputs: dict[Variant, _PassInputs] = {}
        self._table_starts: dict[int, int] = {}  # by span: the first row that has its frequencies
        self.resize(0)

    def resize(self, pages: int) -> None:
        self.recordings = make_recordings(self.decoder.device)  # the old ones point into the cache, and keep it alive
        self._inputs.clear()
        self.cache.resize(slots := pages * PAGE_SLOTS)
        spans = self.decoder.weights.rotary.spans
        lengths = [max(1, min(span, slots)) for span in spans]
        tables = [self.decoder.rotary_tables(torch.arange(length, device=self.decoder.device)) for length in lengths]
        self.cache.rotary_tables = {kind: torch.cat([each[kind] for each in tables]) for kind in tables[0]}
        self._table_starts = dict(zip(spans, accumulate(lengths, initial=0), strict=False))

    def run(self, pieces: Sequence[Piece], outputs: Sequence[int], observer: Observer | None = None) -> Pass:
        """Writes the pieces to the cache. The head's input is wanted for the last `outputs[b]` tokens of piece b."""
        decoder, counts = self.decoder, [len(piece.tokens) for piece in pieces]
        tokens, has_adapters = sum(counts), any(piece.sequence.request.adapter for piece in pieces)
        is_short = max(counts) <= SHORT_PIECE and observer is None
        variant = self.recordings.variant(tokens, has_adapters) if is_short else None
        text_starts, columns = self._columns(pieces, counts, outputs, variant.tokens if variant else None)
        if variant is None:
            inputs = self._views(upload(columns, decoder.device), tokens, len(pieces), max(counts), has_adapters)
        else:
            inputs = self._recorded_inputs(variant)
            upload(columns, decoder.device, out=inputs.words)

        ids = torch.cat([self._latest, inputs.ids]).index_select(0, inputs.sources)
        ids.clamp_(0, decoder.embedding_rows - 1)  # a row may have failed, and a draft's vocabulary be padded otherwise
        self.cache.text.index_put_((inputs.batch.slots,), ids)
        decoder.embed(ids, out=inputs.embedded)
        wanted = inputs.wanted[: sum(outputs)]
        if variant is None:
            hidden = decoder.forward(inputs.embedded, inputs.batch, self.cache, wanted, observer)
        else:
            hidden = self.recordings.run(variant, lambda: decoder.forward(inputs.embedded, inputs.batch, self.cache))
            hidden = hidden[:tokens] if len(wanted) == tokens else hidden.index_select(0, wanted)
        return Pass(hidden, self.cache.text, inputs.batch.pages, text_starts)

    def read(self, text: Sequence[int], adapter: str | None = None, observer: Observer | None = None) -> Tensor:
        """The head's input at every position of a text, which overwrites the cache's first pages."""
        sequence, chunk = self._in_first_pages(text, adapter), CHUNK_TOKENS[self.decoder.device.type]
        pieces = (
            Piece(sequence, start, sequence.tokens[start : start + chunk], 0) for start in range(0, len(text), chunk)
        )
        return torch.cat([self.run([piece], [len(piece.tokens)], observer).hidden.clone() for piece in pieces])

    def record_all(self, most_tokens: int) -> None:
        """Records the passes that short pieces of up to so many tokens need. It overwrites the cache's first page."""
        for adapter in list(self._adapters)[:2]:
            sequence = self._in_first_pages([0], adapter)
            variants = {self.recordings.variant(tokens + 1, adapter is not None) for tokens in range(most_tokens)}
            for tokens, _ in sorted(filter(None, variants), reverse=True):  # the smaller ones fit in the first's memory
                self.decoder.logits(self.run([Piece(sequence, 0, [0], 0)] * tokens, [1] * tokens).hidden)

    def _in_first_pages(self, text: Sequence[int], adapter: str | None) -> TokenSequence:
        sequence = TokenSequence(0, Request(list(text), 0, adapter=adapter), len(text))
        sequence.pages.extend(range(pages_for(len(text))))
        sequence.span = self.decoder.weights.rotary.span(len(text))
        if self.cache.slots < len(text):
            self.resize(len(sequence.pages))
        return sequence

    def _columns(
        self, pieces: Sequence[Piece], counts: list[int], outputs: Sequence[int], recorded: int | None
    ) -> tuple[list[int], list[Any]]:
        """The pieces' first virtual slots, and the words of `_views`, padded to the tokens of a `recorded` pass."""
        sequences = [piece.sequence for piece in pieces]
        pages = numpy.frombuffer(b"".join([sequence.pages for sequence in sequences]), numpy.int32)
        text_starts = list(accumulate([len(sequence.pages) * PAGE_SLOTS for sequence in sequences[:-1]], initial=0))
        query_starts = list(accumulate(counts, initial=0))
        by_piece = [
            text_starts,
            [piece.start - first for piece, first in zip(pieces, query_starts, strict=False)],
            [self._table_starts[sequence.span] for sequence in sequences],
            [self._adapters[sequence.request.adapter] for sequence in sequences],
            [end - count for end, count in zip(query_starts[1:], outputs, strict=True)],
        ]
        starts, shifts, table_starts, adapters, first_wanted = numpy.array(by_piece).repeat(counts, axis=1)
        rows = numpy.arange(query_starts[-1])
        ids = numpy.fromiter(chain.from_iterable([piece.tokens for piece in pieces]), numpy.int32)
        positions, wanted = rows + shifts, rows[rows >= first_wanted]
        slots = pages[(starts + positions) // PAGE_SLOTS] * PAGE_SLOTS + positions % PAGE_SLOTS
        sources = numpy.where(ids < 0, ~ids, len(self._latest) + rows)

        table = numpy.zeros((9, recorded or len(rows)), numpy.int32)
        table[:, : len(rows)] = (
            ids,
            sources,
            rows,
            rows,
            positions + table_starts,
            slots,
            adapters,
            starts,
            positions + 1,
        )
        table[2, : len(wanted)], table[3], table[5, len(rows) :] = wanted, numpy.arange(table.shape[1]), NO_SLOT
        if recorded:  # each token is a sequence, and padding has no keys
            return text_starts, [table.ravel(), numpy.arange(recorded + 1), pages]
        key_lengths = [piece.start + count for piece, count in zip(pieces, counts, strict=True)]
        return text_starts, [table[:7].ravel(), text_starts, key_lengths, query_starts, pages]

    def _recorded_inputs(self, variant: Variant) -> _PassInputs:
        if (inputs := self._inputs.get(variant)) is None:
            longest = pages_for(min(self.cache.slots, self.decoder.architecture.context))
            words = self._latest.new_zeros((10 + longest) * variant.tokens + 1)
            inputs = self._inputs[variant] = self._views(words, variant.tokens, variant.tokens, 1, variant.has_adapters)
        return inputs

    def _views(self, words: Tensor, tokens: int, sequences: int, max_queries: int, has_adapters: bool) -> _PassInputs:
        sizes = [*[tokens] * 7, sequences, sequences, sequences + 1]
        ids, sources, wanted, rows, positions, slots, adapters, *indices = words.split(
            [*sizes, len(words) - sum(sizes)]
        )
        key_starts, key_lengths, query_starts, pages = indices
        batch = ForwardBatch(
            rows,
            positions,
            slots,
            query_starts,
            key_starts,
            key_lengths,
            pages,
            max_queries,
            adapters if has_adapters else None,
        )
        embedded = words.new_empty((tokens, self.decoder.architecture.hidden_size), dtype=self.decoder.dtype)
        return _PassInputs(words, embedded, ids, sources, wanted, batch)
