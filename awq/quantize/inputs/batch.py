"""All that a model is called with, once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from awq.hf.tasks import Extra, Task

PROBE_TOKENS = 8


class Batch(NamedTuple):
    ids: Tensor  # [samples, length]; the decoder's, if there is an encoder too
    extra: Extra


def probe_input(model: Any, task: Task) -> Batch:
    """A few tokens, on which to see how the model runs."""
    ids, config = torch.arange(PROBE_TOKENS)[None] + 1, model.config
    if task is Task.TRANSCRIPTION:
        return Batch(ids, {model.main_input_name: torch.ones(1, *sound_shape(model))})
    if config.is_encoder_decoder and isinstance(config.eos_token_id, int):
        ids[0, -1] = config.eos_token_id  # where a classifier reads its answer
    return Batch(ids, {"input_ids": ids} if task.decodes else {})


def sound_shape(model: Any) -> tuple[int, ...]:
    """That of a sample's features: Whisper's whole window of a spectrogram, or a second of a wave."""
    config = model.config
    return (
        (16_000,) if model.main_input_name == "input_values" else (config.num_mel_bins, 2 * config.max_source_positions)
    )
