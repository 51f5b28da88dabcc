"""Calibration text that the model writes itself."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from awq.errors import InputError
from awq.hf.text.tokens import vocabulary_size
from awq.support.progress import progress

# Many short passages cover more subjects than a few long ones, and take fewer steps over a shorter cache.
PASSAGE_TOKENS = 128
CACHED_TOKENS = 160 * PASSAGE_TOKENS  # in one batch
MAX_TOKENS = 2**24
SEED = 0
ALTERNATIVE = "Give text with --calib (calib_data): a file, or pileval."


@torch.no_grad()
def write_samples(model: PreTrainedModel, load: Callable[[], Any], samples: int, length: int) -> list[list[int]]:
    """Samples from the model's own distribution, the same on every run. The global RNG is not touched.

    `model` may be a skeleton; `load` gives a private copy that is ready to run.
    """
    if samples * length > MAX_TOKENS:
        raise InputError(f"The model writes at most {MAX_TOKENS:,} tokens. Ask for fewer or shorter samples.")
    start = _first_token(model)
    passages = math.ceil(length / PASSAGE_TOKENS)  # in each sample
    steps = math.ceil(length / passages) - 1
    draws = torch.rand(samples * passages, steps, generator=torch.Generator().manual_seed(SEED), device="cpu")
    batches = draws.tensor_split(math.ceil(draws.numel() / CACHED_TOKENS))
    try:
        writer = load()
        device = writer.get_input_embeddings().weight.device
        with progress("Writing calibration text", draws.numel(), "token") as bar:
            written = [_write(writer, start, batch.to(device), bar.update) for batch in batches]
    except torch.cuda.OutOfMemoryError as error:
        raise InputError(f"The GPU has too little memory for the model to write its own text. {ALTERNATIVE}") from error
    return torch.cat(written).view(samples, -1)[:, :length].tolist()


def _write(model: Any, start: int, draws: Tensor, advance: Callable[[int], object]) -> Tensor:
    """One passage for each row of uniform `draws`. After an end-of-text token it goes on, as in training."""

    def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
        cumulative = logits.softmax(-1).cumsum(-1)
        total = cumulative[:, -1:]
        if not total.isfinite().all():
            raise InputError(f"The model gives NaN in {model.dtype}, so it can't write text. {ALTERNATIVE}")
        chosen = torch.searchsorted(cumulative, draws[:, input_ids.shape[1] - 1, None] * total, right=True)
        advance(len(draws))
        return torch.zeros_like(logits).scatter_(1, chosen.clamp(max=logits.shape[1] - 1), 1.0)

    # Greedy search over the chosen token: `generate` knows every model's cache, but can't take a random generator.
    model.generation_config = GenerationConfig(max_new_tokens=draws.shape[1], do_sample=False, use_cache=True)
    first = torch.full((len(draws), 1), start, device=draws.device)
    return model.generate(first, attention_mask=torch.ones_like(first), logits_processor=LogitsProcessorList([choose]))


def _first_token(model: PreTrainedModel) -> int:
    size = vocabulary_size(model)
    for key in ("bos_token_id", "eos_token_id"):
        for config in (model.generation_config, model.config.get_text_config()):
            token = getattr(config, key, None)
            token = token[0] if isinstance(token, list) and token else token
            if isinstance(token, int) and 0 <= token < size:
                return token
    raise InputError(f"The model names no first or last token to start writing from. {ALTERNATIVE}")
