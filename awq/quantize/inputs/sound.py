"""Recordings, as a speech model's encoder takes them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoFeatureExtractor

from awq.checkpoint.reader import Checkpoint
from awq.corpus.spans import evenly
from awq.errors import CheckpointError, InputError
from awq.hf.tasks import Extra
from awq.support.extras import require
from awq.support.messages import summary

CLIP_SECONDS = 30
MIN_SECONDS = 0.1
RATES = range(4_000, 400_000)  # samples a second


def clips(checkpoint: Checkpoint, model: Any, recordings: Sequence[Path], count: int) -> list[Extra]:
    """The features of up to `count` clips, from all over the recordings."""
    try:
        extractor = AutoFeatureExtractor.from_pretrained(checkpoint.folder)
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"Can't load the feature extractor of {checkpoint.name}: {summary(error)}. Copy its files in."
        ) from error
    name, rate = model.main_input_name, extractor.sampling_rate
    spans = [span for path in evenly(recordings, count) for span in _spans(path)]
    waves = (_read(*span, rate).numpy() for span in evenly(spans, count))
    return [{name: extractor(wave, sampling_rate=rate, return_tensors="pt")[name]} for wave in waves]


def _spans(path: Path) -> Iterator[tuple[Path, int, int]]:
    """Each clip's first frame, and its number of frames."""
    try:
        facts = require("soundfile", "Reading recordings").info(path)
        if facts.samplerate not in RATES:
            raise RuntimeError(f"it has {facts.samplerate} samples a second")
    except RuntimeError as error:
        raise _unreadable(path, error) from error
    size = CLIP_SECONDS * facts.samplerate
    return ((path, start, size) for start in range(0, facts.frames - int(MIN_SECONDS * facts.samplerate), size))


def _read(path: Path, start: int, frames: int, rate: int) -> Tensor:
    """One channel, at this rate."""
    try:
        values, stored = require("soundfile", "Reading recordings").read(
            path, frames, start, dtype="float32", always_2d=True
        )
        spectrum = torch.fft.rfft(torch.from_numpy(values).mean(1).nan_to_num(0, 0, 0), norm="forward")
    except RuntimeError as error:
        raise _unreadable(path, error) from error
    return torch.fft.irfft(spectrum, len(values) * rate // stored, norm="forward")


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(f"Can't read the recording {path}: {summary(error)}. Convert it to WAV or FLAC, or remove it.")
