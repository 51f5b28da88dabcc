"""A step's pieces, packed end to end and run through a decoder and its cache."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from awq.engine.cache import KVCache
from awq.engine.model import Decoder, ForwardBatch, Observer
from awq.engine.pages import pages_for
from awq.engine.recording import Variant, graph_variants, make_recordings
from awq.engine.request import Request
from awq.engine.sequence import Piece, TokenSequence
from awq.engine.transfer import upload
from awq.ops.kv_cache import PAGE_SLOTS

CHUNK_TOKENS = {"cuda": 2048, "cpu": 512}  # in one step
SHORT_PIECE = 16  # tokens; if no piece is longer, each token attends as if it were decoded, so one recording serves all
NO_ADAPTER = NO_SLOT = -1


class Texts(NamedTuple):
    """Where the sampler finds the tokens of a step's sequences."""

    tokens: Tensor  # by slot
    pages: Tensor  # the pieces' page tables, end to end
    starts: list[int]  # each piece's first virtual slot


class Pass(NamedTuple):
    """What a step has computed. It lasts until the runner's next."""

    hidden: Tensor  # the head's input for each piece's outputs in turn
    texts: Texts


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
        counts, has_adapters = (
            [len(piece.tokens) for piece in pieces],
            any(piece.sequence.request.adapter for piece in pieces),
        )
        sequences = None if max(counts) <= SHORT_PIECE else max(len(pieces), sum(outputs))
        variant = self.recordings.variant(Variant(sum(counts), has_adapters, sequences))
        if variant is not None and observer is None:
            return self._replay(variant, pieces, outputs)
        exact = Variant(sum(counts), has_adapters, len(pieces))
        text_starts, columns = self._columns(exact, pieces, outputs)
        inputs = self._views(exact, upload(columns, self.decoder.device), max(counts))
        self._embed(inputs)
        hidden = self.decoder.forward(
            inputs.embedded, inputs.batch, self.cache, inputs.wanted[: sum(outputs)], observer
        )
        return Pass(hidden, Texts(self.cache.text, inputs.batch.pages, text_starts))

    def read(self, text: Sequence[int], adapter: str | None = None, observer: Observer | None = None) -> Tensor:
        """The head's input at every position of a text, which overwrites the cache's first pages."""
        sequence, chunk = self._in_first_pages(text, adapter), CHUNK_TOKENS[self.decoder.device.type]
        pieces = (
            Piece(sequence, start, sequence.tokens[start : start + chunk], 0) for start in range(0, len(text), chunk)
        )
        return torch.cat([self.run([piece], [len(piece.tokens)], observer).hidden.clone() for piece in pieces])

    def record_graphs(self, max_sequences: int) -> None:
        """Records every graph that so many sequences can need. It overwrites the cache's first page."""
        piece = Piece(self._in_first_pages([0], None), 0, [0], 0)
        for has_adapters in {False, bool(self.decoder.weights.adapters)}:
            for variant in graph_variants(max_sequences, has_adapters):
                hidden = self._replay(variant, [piece], [1]).hidden
                self.decoder.logits(hidden.expand(variant.sequences or variant.tokens, -1).contiguous())

    def _replay(self, variant: Variant, pieces: Sequence[Piece], outputs: Sequence[int]) -> Pass:
        decoder, count = self.decoder, sum(outputs)
        if (inputs := self._inputs.get(variant)) is None:
            longest = pages_for(min(self.cache.slots, decoder.architecture.context))
            words = self._latest.new_zeros(
                7 * variant.tokens + (3 + longest) * (variant.sequences or variant.tokens) + 1
            )
            inputs = self._inputs[variant] = self._views(variant, words, variant.tokens if variant.sequences else 1)
        text_starts, columns = self._columns(variant, pieces, outputs)
        upload(columns, decoder.device, out=inputs.words)
        rows = inputs.wanted[: variant.sequences] if variant.sequences else None
        forward = partial(decoder.forward, inputs.embedded, inputs.batch, self.cache, rows)
        hidden = self.recordings.run(variant, partial(self._embed, inputs), forward)
        is_in_order = variant.sequences or count == sum(len(piece.tokens) for piece in pieces)
        hidden = hidden[:count] if is_in_order else hidden.index_select(0, inputs.wanted[:count])
        return Pass(hidden, Texts(self.cache.text, inputs.batch.pages, text_starts))

    def _embed(self, inputs: _PassInputs) -> None:
        ids = torch.cat([self._latest, inputs.ids]).index_select(0, inputs.sources)
        # A row may have failed, and a draft's vocabulary be padded otherwise.
        ids.clamp_(0, self.decoder.embedding_rows - 1)
        self.cache.text.index_put_((inputs.batch.slots,), ids)
        self.decoder.embed(ids, out=inputs.embedded)

    def _in_first_pages(self, text: Sequence[int], adapter: str | None) -> TokenSequence:
        sequence = TokenSequence(0, Request(list(text), 0, adapter=adapter), len(text))
        sequence.pages.extend(range(pages_for(len(text))))
        sequence.span = self.decoder.weights.rotary.span(len(text))
        if self.cache.slots < len(text):
            self.resize(len(sequence.pages))
        return sequence

    def _columns(
        self, variant: Variant, pieces: Sequence[Piece], outputs: Sequence[int]
    ) -> tuple[list[int], list[Any]]:
        """The pieces' first virtual slots, and the words that `_views` divides. Padding has no slot and no keys."""
        counts = [len(piece.tokens) for piece in pieces]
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

        table = numpy.zeros((7, variant.tokens), numpy.int32)
        table[:5, : len(rows)] = ids, sources, positions + table_starts, slots, adapters
        table[3, len(rows) :], table[5], table[6, : len(wanted)] = NO_SLOT, numpy.arange(variant.tokens), wanted
        runs = numpy.zeros((2, variant.sequences or variant.tokens), numpy.int32)
        if variant.sequences is None:
            runs[:, : len(rows)], query_starts = (starts, positions + 1), list(range(variant.tokens + 1))
        else:
            runs[:, : len(pieces)] = text_starts, [piece.start + len(piece.tokens) for piece in pieces]
            query_starts += [variant.tokens] * (variant.sequences - len(pieces))
        return text_starts, [table.ravel(), runs.ravel(), query_starts, pages]

    def _views(self, variant: Variant, words: Tensor, max_queries: int) -> _PassInputs:
        tokens, sequences = variant.tokens, variant.sequences or variant.tokens
        sizes = [*[tokens] * 7, sequences, sequences, sequences + 1]
        ids, sources, positions, slots, adapters, rows, wanted, *runs = words.split([*sizes, len(words) - sum(sizes)])
        key_starts, key_lengths, query_starts, pages = runs
        indices = (rows, positions, slots, query_starts, key_starts, key_lengths, pages)
        batch = ForwardBatch(*indices, max_queries, adapters if variant.has_adapters else None)
        embedded = words.new_empty((tokens, self.decoder.architecture.hidden_size), dtype=self.decoder.dtype)
        return _PassInputs(words, embedded, ids, sources, wanted, batch)
