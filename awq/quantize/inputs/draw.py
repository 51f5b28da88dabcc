"""The samples that suit a model's task."""

import hashlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from awq.checkpoint.reader import Checkpoint
from awq.corpus import Corpus
from awq.corpus.chats import Chat
from awq.corpus.passages import Passage
from awq.corpus.spans import evenly
from awq.errors import InputError
from awq.hf.tasks import Task, judged_task, other_senses, task_of
from awq.quantize import calibration
from awq.quantize.calibration import MAX_HELD_OUT, Samples
from awq.quantize.inputs.batch import Batch
from awq.quantize.inputs.decoded import with_answers
from awq.quantize.inputs.framed import Framer
from awq.quantize.inputs.pictured import encode_chats
from awq.quantize.inputs.sound import clips
from awq.support.messages import get_logger

logger = get_logger(__name__)

ONE_ASIDE_IN = 5  # of the clips or the chats with images, each of which has little text to judge by


@dataclass(frozen=True)
class Drawing:
    """`model` may be a skeleton. `load_writer` gives a private copy that is ready to run."""

    checkpoint: Checkpoint
    model: Any
    get_tokenizer: Callable[[], PreTrainedTokenizerBase]
    load_writer: Callable[[], Any]
    count: int
    length: int

    def samples(self, corpus: Corpus | None, writes: bool, takes_images: bool) -> Samples:
        """With `writes`, a language model writes more samples beside those of the corpus. With none, it writes all."""
        model, task, judged = self.model, task_of(self.model), judged_task(self.checkpoint, self.model)
        if task is Task.TRANSCRIPTION:
            return self._recorded(corpus)
        can_write = task is Task.GENERATION and not getattr(model.config, "use_bidirectional_attention", False)
        if corpus is None and not can_write:
            raise InputError(
                f"A {type(model).__name__} can't write its own calibration text. "
                "Give some that is like what it will read with --calib (calib_data): a file, or pileval."
            )
        senses = other_senses(model) if task is Task.GENERATION else []
        if corpus is not None and takes_images and "images" in senses:
            samples = self._pictured(corpus, writes)
        else:
            samples = self._text(corpus, self.count, writes and can_write)
        if senses and not samples.extras:
            hint = " Chats with images in --calib would be used whole." * (takes_images and "images" in senses)
            logger.info(
                "The model also takes %s, and is calibrated and judged on text only.%s", " and ".join(senses), hint
            )
            samples = replace(samples, origin=f"{samples.origin} (text only)")
        if judged is Task.GENERATION or samples.extras:
            return samples
        framer = Framer(model, judged, self.get_tokenizer())
        fitted = samples.fitted if can_write else framer.batches(samples.batches)
        unseen = framer.batches(samples.held_out)
        if task.decodes:
            both = with_answers(self.load_writer(), [{"input_ids": batch.ids} for batch in (*fitted, *unseen)])
            fitted, unseen = both[: len(fitted)], both[len(fitted) :]
        return samples.holding(fitted, unseen)

    def _text(
        self, corpus: Corpus | None, count: int, writes: bool, spread: tuple[Passage, list[Passage]] | None = None
    ) -> Samples:
        return calibration.prepare(
            self.model, self.get_tokenizer, corpus, count, self.length, self.load_writer, writes, spread
        )

    def _pictured(self, corpus: Corpus, writes: bool) -> Samples:
        """Chats with images get the share of the tokens that they have of the corpus."""
        first, passages = calibration.spread_of(corpus, self.count, self.length)
        chats = {each.number: [part for _, part in each.parts if isinstance(part, Chat)] for each in passages}
        chats = {number: found for number, found in chats.items() if any(chat.images for chat in found)}
        pool = [chat for found in chats.values() for chat in found]
        random.Random(0).shuffle(pool)
        pool.sort(key=lambda chat: not chat.images)
        share = math.ceil(self.count * len(chats) / max(1, len(passages)))
        folders = [*dict.fromkeys(path.parent for path in corpus.paths), Path()]
        tokens = share * self.length * ONE_ASIDE_IN // (ONE_ASIDE_IN - 1)
        batches = encode_chats(self.checkpoint, self.model, pool, folders, tokens, self.length) if pool else []
        if len(batches) < 2 or not any(each.is_floating_point() for each in batches[0].extra.values()):
            return self._text(corpus, self.count, writes, (first, passages))
        fitted, unseen = _held_apart(batches)
        samples = Samples([], [], corpus.origin, opening=calibration.opening_of(first), is_cut=corpus.is_cut)
        if (rest := [each for each in passages if each.number not in chats]) and share < self.count:
            samples = self._text(corpus, self.count - share, writes, (first, rest))
        samples = replace(samples, origin=f"{samples.origin}, with images")
        return samples.holding([*samples.fitted, *fitted], [*samples.unseen, *unseen])

    def _recorded(self, corpus: Corpus | None) -> Samples:
        kind = type(self.model).__name__
        if corpus is None or not corpus.recordings:
            raise InputError(
                f"A {kind} listens to speech, so it is calibrated on recordings, not on text. "
                "Give --calib (calib_data) a folder of WAV, FLAC, MP3 or Ogg files. They need no transcripts."
            )
        inputs = clips(self.checkpoint, self.model, corpus.recordings, self.count + MAX_HELD_OUT)
        if len(inputs) < 2:
            raise InputError(
                f"{corpus.name} has less than two clips, and one is held out. Give some minutes of speech."
            )
        if len(inputs) < self.count:
            logger.warning(
                "There are only %d of the %d clips asked for. More give a better model.", len(inputs), self.count
            )
        opening = hashlib.sha256(b"".join(each.numpy().tobytes() for each in inputs[0].values())).hexdigest()
        samples = Samples([], [], "recordings", "other recordings from the same source", opening)
        return samples.holding(*_held_apart(with_answers(self.load_writer(), inputs)))


def _held_apart(batches: Sequence[Batch]) -> tuple[list[Batch], list[Batch]]:
    """Those to calibrate on, and those to judge by."""
    aside = evenly(range(len(batches)), min(max(1, len(batches) // ONE_ASIDE_IN), MAX_HELD_OUT))
    return [batch for number, batch in enumerate(batches) if number not in aside], [batches[n] for n in aside]
