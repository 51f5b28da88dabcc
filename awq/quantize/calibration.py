"""The samples of a run: those that it calibrates on, and those held out to judge it."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from awq.corpus import Corpus
from awq.corpus.passages import Passage, thinned, unbroken_runs
from awq.corpus.spans import evenly
from awq.errors import CheckpointError, InputError
from awq.hf.ends import embedding_width
from awq.hf.tasks import Extra
from awq.hf.text import tokens
from awq.quantize.generated import MAX_TOKENS, continue_samples, write_samples
from awq.quantize.inputs.batch import Batch
from awq.support.messages import get_logger

logger = get_logger(__name__)

DEFAULT_SAMPLES = {"cuda": 128, "cpu": 32}
MAX_HELD_OUT, ONE_HELD_OUT_IN = 8, 9  # samples; of a source's samples
# Where the model adds to the text, it writes half as much again freely, which serves text unlike it. It also continues
# pieces of the text, since a Hessian from little text is overfitted. That ends at a multiple of the text, at a number
# of tokens, or at a number of values in their hidden states, whichever is least.
FREE_SHARE, MAX_MULTIPLE, ENOUGH_TOKENS, MAX_STREAM_VALUES = 0.5, 16, 2**18, 2**28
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
    extras: Sequence[Extra] = ()  # for each of `batches` and then of `held_out`, unless none has any

    @property
    def fitted(self) -> list[Batch]:
        return list(map(Batch, self.batches, self.extras or repeat({})))

    @property
    def unseen(self) -> list[Batch]:
        return list(map(Batch, self.held_out, self.extras[len(self.batches) :] or repeat({})))

    def holding(self, fitted: Sequence[Batch], unseen: Sequence[Batch]) -> "Samples":
        """Samples of the same origin, with these batches."""
        extras = [batch.extra for batch in (*fitted, *unseen)]
        batches, held_out = ([batch.ids for batch in part] for part in (fitted, unseen))
        return replace(self, batches=batches, held_out=held_out, extras=extras if any(extras) else ())

    @property
    def batch_count(self) -> int:
        return len(self.batches) + len(self.held_out)


def pack_samples(samples: Samples) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The samples as tensors and JSON, for the resume state and for other workers."""
    parts = {"calibration": samples.batches, "held_out": samples.held_out}
    tensors = {f"{part}.{n}": batch for part, batches in parts.items() for n, batch in enumerate(batches)}
    tensors |= {f"extra.{n}.{name}": each for n, extra in enumerate(samples.extras) for name, each in extra.items()}
    return tensors, {fact: getattr(samples, fact) for fact in SAMPLE_FACTS}


def unpack_samples(tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> Samples:
    def batches(part: str) -> list[Tensor]:
        return [tensors[f"{part}.{n}"] for n in range(sum(key.startswith(part) for key in tensors))]

    def extra(prefix: str) -> Extra:
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}

    fitted, held_out = batches("calibration"), batches("held_out")
    extras = [extra(f"extra.{n}.") for n in range(len(fitted) + len(held_out))]
    return Samples(
        fitted,
        held_out,
        **{key: facts[key] for key in SAMPLE_FACTS if key in facts},
        extras=extras if any(extras) else (),
    )


def prepare(
    model: PreTrainedModel,
    get_tokenizer: Callable[[], PreTrainedTokenizerBase],
    corpus: Corpus | None,
    samples: int,
    length: int,
    load_whole: Callable[[], PreTrainedModel],
    writes: bool = False,
    spread: tuple[Passage, list[Passage]] | None = None,
) -> Samples:
    """Samples from the corpus, and with `writes` more that the model writes. With no corpus, it writes them all.

    What is held out depends on the source and the length alone, so that any two runs on it can be compared.
    `model` may be a skeleton. `load_whole` gives a private copy that is ready to run, and is called only to write.
    `spread` is from `spread_of`, if the corpus has been read already.
    """
    load_whole = cache(load_whole)
    if corpus is None:
        rows = write_samples(model, load_whole, samples + sum(written_counts(model, samples, length)) * writes, length)
        held_out = write_samples(model, load_whole, MAX_HELD_OUT, length, seed=1)
        return Samples(tokens.to_batches(rows), tokens.to_batches(held_out), WRITTEN)

    get_tokenizer = cache(get_tokenizer)
    encoder = tokens.Encoder(get_tokenizer)
    if samples * length > MAX_TOKENS and len(encoder.first_tokens(corpus, MAX_TOKENS + 1)) > MAX_TOKENS:
        raise InputError(f"Calibration takes at most {MAX_TOKENS:,} tokens. Ask for fewer or shorter samples.")
    first, passages = spread or spread_of(corpus, samples, length)
    pool, held_out, held_out_origin = _draw(model, encoder, get_tokenizer, corpus, passages, length)
    whole = [row for row in pool if len(row) == length]
    rows = evenly(whole if len(whole) >= samples else pool, samples)
    if len(rows) < len(pool):
        logger.info("Drawing the samples from all over %s.", "what was read" if corpus.is_cut else corpus.name)
    if (count := _count(rows)) < samples * length:
        logger.warning(
            "The calibration text has only %d of the %d tokens asked for%s. More text gives a better model.",
            count,
            samples * length,
            ", beside those held out" if held_out_origin == SAME_SOURCE else "",
        )
    origin = f"the start of {corpus.origin}" if corpus.is_cut else corpus.origin
    if writes:
        written = write_more(model, load_whole, rows, encoder.start(), samples, length)
        rows, origin = written + rows, f"{origin}, and {WRITTEN}"
    return Samples(
        tokens.to_batches(rows), tokens.to_batches(held_out), origin, held_out_origin, opening_of(first), corpus.is_cut
    )


def spread_of(corpus: Corpus, samples: int, length: int) -> tuple[Passage, list[Passage]]:
    """The corpus's first passage, and enough from all over it for so many samples."""
    count = max(min(samples, MAX_TOKENS // length) + MAX_HELD_OUT, MIN_PASSAGES)
    return corpus.spread(count, max(PASSAGE * length, MIN_PASSAGE))


def opening_of(first: Passage) -> str:
    return hashlib.sha256(ascii(first.parts).encode()).hexdigest()


def write_more(
    model: PreTrainedModel,
    load: Callable[[], PreTrainedModel],
    given: Rows,
    start: int | None,
    samples: int,
    length: int,
) -> Rows:
    """What the model adds to the `given` rows, where so many `samples` were asked for."""
    free, continued = written_counts(model, samples, length)
    return write_samples(model, load, free, length) + continue_samples(load, given, start, continued, length)


def written_counts(model: PreTrainedModel, samples: int, length: int) -> tuple[int, int]:
    """How many samples the model adds to so many: freely, and by continuing them."""
    free, enough = math.ceil(samples * FREE_SHARE), min(ENOUGH_TOKENS, MAX_STREAM_VALUES // embedding_width(model))
    return free, max(0, min(MAX_MULTIPLE * samples, enough // length) - samples - free)


def are_alike(stored: Samples, given: Samples) -> bool:
    """Whether both come from one text. Samples that the model wrote may come first, and aren't written again."""
    if stored.opening != given.opening:
        return False
    if stored.is_cut or given.is_cut:  # how far a stream gets in its time differs from run to run
        return True
    if read := _encoders_input(given):  # what a decoder writes may differ on another machine
        return _encoders_input(stored) == read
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


def _draw(
    model: PreTrainedModel,
    encoder: tokens.Encoder,
    get_tokenizer: Callable[[], PreTrainedTokenizerBase],
    corpus: Corpus,
    passages: list[Passage],
    length: int,
) -> tuple[Rows, Rows, str]:
    """Samples to choose from, those to hold out, and where the latter are from."""

    @cache
    def encoded(numbers: tuple[int, ...]) -> Rows:
        runs = unbroken_runs(kept[number] for number in numbers)
        ids = (list(tokens.in_vocabulary(model, encoder.tokens(documents))) for documents in runs)
        return [row for run in ids for row in tokens.cut(run, length, encoder.start())]

    kept = {each.number: each for each in passages}
    fixed = [each.number for each in thinned(passages, MIN_PASSAGES)]  # the same for any number of samples

    if len(fixed) >= MIN_PASSAGES:  # then whole passages can be spared
        aside = evenly(fixed, MAX_HELD_OUT)
        spare = [row for number in aside for row in encoded((number,))[:1]]
        rest, pool = (encoded(tuple(n for n in numbers if n not in aside)) for numbers in (fixed, kept))
        everything = pool
    else:
        everything = encoded(tuple(fixed))
        tokens.require_some(corpus, _count(everything))
        aside = evenly(range(len(everything)), min(len(everything) // ONE_HELD_OUT_IN, MAX_HELD_OUT))
        spare = [everything[index] for index in aside]
        rest = pool = [row for index, row in enumerate(everything) if index not in aside]

    spare = _predicting(spare)
    if _count(spare) >= min(MIN_HELD_OUT_TOKENS, length) and _share_found(spare, rest, REPEAT_TOKENS) <= MAX_REPEATED:
        return pool, spare, SAME_SOURCE
    if built_in := _built_in(model, get_tokenizer, length):
        return everything, built_in, BUILT_IN
    return *((pool, spare) if spare else _split_end(everything, length)), SAME_SOURCE


def _split_end(rows: Rows, length: int) -> tuple[Rows, Rows]:
    """The start and the end of a text that is too short to spare a whole sample."""
    ids = [token for row in rows for token in row]
    kept = len(ids) - max(len(ids) // (ONE_HELD_OUT_IN - 1), 2)
    if kept < 2:
        raise InputError(f"{len(ids)} tokens are too few to calibrate on and hold some out. Give some pages of text.")
    return tokens.cut(ids[:kept], length), _predicting(tokens.cut(ids[kept:], length))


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


def _encoders_input(samples: Samples) -> Rows:
    return _rows(extra["input_ids"] for extra in samples.extras if "input_ids" in extra)


def _rows(batches: Iterable[Tensor]) -> Rows:
    return [row for batch in batches for row in batch.tolist()]


def _predicting(rows: Rows) -> Rows:
    """A sample of one token predicts nothing."""
    return [row for row in rows if len(row) > 1]


def _count(rows: Rows) -> int:
    return sum(map(len, rows))
