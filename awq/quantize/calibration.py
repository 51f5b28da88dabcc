"""The samples of a run: those that it calibrates on, and those held out to judge it."""

import hashlib
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from awq.corpus import Corpus
from awq.corpus.passages import unbroken_runs
from awq.corpus.spans import evenly
from awq.errors import CheckpointError, InputError
from awq.hf.text import tokens
from awq.quantize.generated import MAX_TOKENS, write_samples
from awq.support.messages import get_logger

logger = get_logger(__name__)

DEFAULT_SAMPLES = {"cuda": 128, "cpu": 32}
SAMPLES_PER_HELD_OUT = 8
MIN_HELD_OUT, MAX_HELD_OUT = 2, 8  # samples
MIN_HELD_OUT_TOKENS = 256  # of the user's text; fewer would give a noisier verdict than the built-in text does
PASSAGE = 16  # characters of a passage for each token of a sample, so that it holds a few samples
MIN_PASSAGE, MIN_PASSAGES = 2048, 64  # characters of each, and how many a large source gives
REREAD, MIN_FOUND = 16, 0.25  # to recognize the source of a first release's run: see `began_with`
REPEAT_TOKENS = 32  # a run of this many tokens doesn't come twice by chance
MAX_REPEATED = 0.5  # share of held-out text that may repeat the calibration text, as templates and boilerplate do
SAMPLE_FACTS = ("origin", "held_out_origin", "opening", "is_cut")  # the first release wrote only two
BUILT_IN_TEXT = Path(__file__).with_name("held_out.txt")

WRITTEN = "text that the model wrote"
SAME_SOURCE = "other text from the same source"
BUILT_IN = "awq's built-in prose, dialogue and code"

Rows = list[list[int]]


@dataclass(frozen=True)
class Samples:
    """Batches of token ids, [samples, length] on the CPU. The origins are for others to read, and name no path."""

    batches: list[Tensor]
    held_out: list[Tensor]
    origin: str
    held_out_origin: str = SAME_SOURCE
    opening: str | None = None  # a digest of the source's first passage; None if the first release drew them
    is_cut: bool = False  # the source wasn't read to its end

    @property
    def batch_count(self) -> int:
        return len(self.batches) + len(self.held_out)


def pack_samples(samples: Samples) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The samples as tensors and JSON, for the resume state and for other workers."""
    parts = {"calibration": samples.batches, "held_out": samples.held_out}
    tensors = {f"{part}.{n}": batch for part, batches in parts.items() for n, batch in enumerate(batches)}
    return tensors, {fact: getattr(samples, fact) for fact in SAMPLE_FACTS}


def unpack_samples(tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> Samples:
    def batches(part: str) -> list[Tensor]:
        return [tensors[f"{part}.{n}"] for n in range(sum(key.startswith(part) for key in tensors))]

    return Samples(
        batches("calibration"), batches("held_out"), **{key: facts[key] for key in SAMPLE_FACTS if key in facts}
    )


def prepare(
    model: PreTrainedModel,
    get_tokenizer: Callable[[], PreTrainedTokenizerBase],
    corpus: Corpus | None,
    samples: int,
    length: int,
    load_whole: Callable[[], PreTrainedModel],
    written_share: float = 0.0,
) -> Samples:
    """Samples from the corpus, and `written_share` times as many that the model writes. With none, it writes them all.

    `model` may be a skeleton. `load_whole` gives a private copy that is ready to run, and is called only to write.
    """
    spare = min(max(samples // SAMPLES_PER_HELD_OUT, MIN_HELD_OUT), MAX_HELD_OUT)
    extra = math.ceil(samples * written_share)
    if corpus is None:
        rows = write_samples(model, load_whole, spare + samples + extra, length)
        return Samples(tokens.to_batches(rows[spare:]), tokens.to_batches(rows[:spare]), WRITTEN)

    get_tokenizer = cache(get_tokenizer)
    rows, opening = _draw(model, tokens.Encoder(get_tokenizer), corpus, samples + spare, length)
    aside = evenly(range(len(rows)), max(len(rows) - samples, 0))
    if aside and len(rows[-1]) < length:
        aside[-1] = len(rows) - 1
    rows, rest = [row for index, row in enumerate(rows) if index not in aside], [rows[index] for index in aside]
    rows, held_out, held_out_origin = _hold_out(model, get_tokenizer, rows, rest, length)
    if (count := _count(rows)) < samples * length:
        logger.warning(
            "The calibration text has only %d of the %d tokens asked for. More text gives a better model.",
            count,
            samples * length,
        )
    origin = f"the start of {corpus.origin}" if corpus.is_cut else corpus.origin
    if extra:
        rows, origin = write_samples(model, load_whole, extra, length) + rows, f"{origin}, and {WRITTEN}"
    return Samples(
        tokens.to_batches(rows), tokens.to_batches(held_out), origin, held_out_origin, opening, corpus.is_cut
    )


def are_alike(stored: Samples, given: Samples) -> bool:
    """Whether both come from one text. Samples that the model wrote may come first, and aren't written again."""
    if stored.opening != given.opening:
        return False
    if stored.is_cut or given.is_cut:  # how far a stream gets in its time differs from run to run
        return True
    ours, theirs = _rows(given.batches), _rows(stored.batches)
    return theirs[-len(ours) :] == ours and _rows(stored.held_out) == _rows(given.held_out)


def began_with(
    stored: Samples, corpus: Corpus, get_tokenizer: Callable[[], PreTrainedTokenizerBase], samples: int, length: int
) -> bool:
    """Whether the first release, which took a source's start, drew the samples from this one.

    It left out some rows and parts of chats, so of a table or a folder it is enough to find a good share of them.
    """
    encoder, theirs = tokens.Encoder(get_tokenizer), _rows(stored.batches)
    ids = encoder.first_tokens(corpus, min(REREAD * samples * length, max(MAX_TOKENS, samples * length)))
    ours = tokens.cut(ids[: samples * length], length, encoder.start())[:samples]
    if theirs[-len(ours) :] == ours:
        return True
    is_plain = corpus.origin == "a text file"
    return not is_plain and _share_found(theirs, [ids], min(REPEAT_TOKENS, length - 1)) >= MIN_FOUND


def _draw(model: PreTrainedModel, encoder: tokens.Encoder, corpus: Corpus, count: int, length: int) -> tuple[Rows, str]:
    """`count` samples from all over the corpus, or else all of it. Also returns a digest of its opening."""
    runs: list[Sequence[int]]
    if count * length > MAX_TOKENS:
        runs, opening = [encoder.first_tokens(corpus, MAX_TOKENS + 1)], ""
        if len(runs[0]) > MAX_TOKENS:
            raise InputError(f"Calibration takes at most {MAX_TOKENS:,} tokens. Ask for fewer or shorter samples.")
        tokens.check_vocabulary(model, runs[0])
    else:
        first, kept = corpus.spread(max(count, MIN_PASSAGES), max(PASSAGE * length, MIN_PASSAGE))
        opening = hashlib.sha256(ascii(first.parts).encode()).hexdigest()
        runs = [array("i", tokens.in_vocabulary(model, encoder.tokens(documents))) for documents in unbroken_runs(kept)]
    tokens.require_some(corpus, sum(map(len, runs)))
    start = encoder.start()
    step = length - (start is not None)
    places = [(run, offset) for run in runs for offset in range(0, len(run) - step + 1, step)]
    if len(places) < count:
        return evenly(tokens.cut([token for run in runs for token in run], length, start), count), opening
    logger.info("Drawing the samples from all over %s.", "what was read" if corpus.is_cut else corpus.name)
    return [tokens.cut(run[at : at + length], length, start)[0] for run, at in evenly(places, count)], opening


def _hold_out(
    model: PreTrainedModel, get_tokenizer: Callable[[], PreTrainedTokenizerBase], rows: Rows, rest: Rows, length: int
) -> tuple[Rows, Rows, str]:
    """The samples to calibrate on, those to hold out, and where the latter are from. Calibration has first claim."""
    rest = _predicting(rest)
    if _count(rest) >= min(MIN_HELD_OUT_TOKENS, length) and _share_found(rest, rows, REPEAT_TOKENS) <= MAX_REPEATED:
        return rows, rest, SAME_SOURCE
    if built_in := _built_in(model, get_tokenizer, length):
        return rows, built_in, BUILT_IN
    if rest:
        return rows, rest, SAME_SOURCE
    ids = [token for row in rows for token in row]
    kept = len(ids) - min(max(len(ids) // SAMPLES_PER_HELD_OUT, 2), MAX_HELD_OUT * length)
    if kept < 2:
        raise InputError(f"{len(ids)} tokens are too few to calibrate on and hold some out. Give some pages of text.")
    return tokens.cut(ids[:kept], length), _predicting(tokens.cut(ids[kept:], length)), SAME_SOURCE


def _built_in(model: PreTrainedModel, get_tokenizer: Callable[[], PreTrainedTokenizerBase], length: int) -> Rows:
    """The built-in text's samples. There are none for a model without a tokenizer that fits it."""
    try:
        ids = tokens.Encoder(get_tokenizer).first_tokens(Corpus(BUILT_IN_TEXT), MAX_HELD_OUT * length)
        rows = tokens.cut(ids, length, tokens.start_of_text(get_tokenizer()))[:MAX_HELD_OUT]
        tokens.check_vocabulary(model, [token for row in rows for token in row])
    except (CheckpointError, InputError):
        return []
    return _predicting(rows)


def _share_found(rows: Rows, elsewhere: Rows, size: int) -> float:
    """The share of the runs of `size` tokens in `rows` that come `elsewhere` too."""

    def runs(part: Rows) -> Iterator[int]:
        for row in part:
            yield from map(hash, zip(*(islice(row, offset, None) for offset in range(size)), strict=False))

    new = list(runs(rows))
    seen = set(new).intersection(runs(elsewhere))
    return sum(run in seen for run in new) / max(len(new), 1)


def _rows(batches: Iterable[Tensor]) -> Rows:
    return [row for batch in batches for row in batch.tolist()]


def _predicting(rows: Rows) -> Rows:
    """A sample of one token predicts nothing."""
    return [row for row in rows if len(row) > 1]


def _count(rows: Rows) -> int:
    return sum(map(len, rows))
