"""Calibration text that the model writes itself."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from awq.errors import InputError
from awq.hf.tasks import language_part
from awq.hf.text.tokens import vocabulary_size
from awq.support.progress import progress

# Many short passages cover more subjects than a few long ones, and take fewer steps over a shorter cache.
PASSAGE_TOKENS = 128
CONTINUED_TOKENS, PROMPT_SHARE = 256, 3 / 16  # a passage that continues given text, and how much of it is given
CACHED_TOKENS = 160 * PASSAGE_TOKENS  # in one batch
MAX_TOKENS = 2**24
# Not cuDNN's, which makes a new plan for each length of the cache.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
ALTERNATIVE = "Give text with --calib (calib_data): a file, or pileval."


def write_samples(
    model: PreTrainedModel, load: Callable[[], Any], samples: int, length: int, seed: int = 0
) -> list[list[int]]:
    """Samples from the model's own distribution, the same on every run. The global RNG is not touched.

    `model` may be a skeleton; `load` gives a private copy that is ready to run.
    """
    if samples * length > MAX_TOKENS:
        raise InputError(f"The model writes at most {MAX_TOKENS:,} tokens. Ask for fewer or shorter samples.")
    passages = math.ceil(length / PASSAGE_TOKENS)  # in each sample
    prompts = torch.full((samples * passages, 1), _first_token(model), device="cpu")
    return _write_all(load, prompts, math.ceil(length / passages), seed).view(samples, -1)[:, :length].tolist()


def continue_samples(
    load: Callable[[], Any], given: list[list[int]], start: int | None, samples: int, length: int
) -> list[list[int]]:
    """Samples like the `given` ones: each passage is a piece of those, after any `start` token, and what follows it."""
    if not samples:
        return []
    passages, text = math.ceil(length / CONTINUED_TOKENS), [token for row in given for token in row]
    size, prefix = math.ceil(length / passages), [] if start is None else [start]
    piece = min(math.ceil(size * PROMPT_SHARE), len(text))
    offsets = (number * (len(text) - piece) // (samples * passages) for number in range(samples * passages))
    prompts = torch.tensor([[*prefix, *text[offset : offset + piece]] for offset in offsets], device="cpu")
    return _write_all(load, prompts, size, seed=2).view(samples, -1)[:, :length].tolist()


@torch.no_grad()
def _write_all(load: Callable[[], Any], prompts: Tensor, size: int, seed: int) -> Tensor:
    """A passage of `size` tokens that starts with each of the `prompts` [passages, tokens]."""
    if prompts.shape[1] >= size:
        return prompts[:, :size].contiguous()
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(len(prompts), size - prompts.shape[1], generator=generator, device="cpu")
    count = math.ceil(len(prompts) * (size - 1) / CACHED_TOKENS)
    try:
        writer = language_part(load())
        device = writer.get_input_embeddings().weight.device
        batches = zip(prompts.to(device).tensor_split(count), draws.to(device).tensor_split(count), strict=True)
        with progress("Writing calibration text", draws.numel(), "token") as bar, sdpa_kernel(ATTENTION):
            return torch.cat([_write(writer, *batch, bar.update) for batch in batches]).cpu()
    except torch.cuda.OutOfMemoryError as error:
        raise InputError(f"The GPU has too little memory for the model to write its own text. {ALTERNATIVE}") from error


def _write(model: Any, prompts: Tensor, draws: Tensor, advance: Callable[[int], object]) -> Tensor:
    """One passage for each row of uniform `draws`. After an end-of-text token it goes on, as in training."""

    def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
        cumulative = logits.softmax(-1).cumsum(-1)
        total = cumulative[:, -1:]
        if not total.isfinite().all():
            raise InputError(f"The model gives NaN in {model.dtype}, so it can't write text. {ALTERNATIVE}")
        chosen = torch.searchsorted(
            cumulative, draws[:, input_ids.shape[1] - prompts.shape[1], None] * total, right=True
        )
        advance(len(draws))
        return torch.zeros_like(logits).scatter_(1, chosen.clamp(max=logits.shape[1] - 1), 1.0)

    # Greedy search over the chosen token: `generate` knows every model's cache, but can't take a random generator.
    model.generation_config = GenerationConfig(max_new_tokens=draws.shape[1], do_sample=False, use_cache=True)
    return model.generate(
        prompts, attention_mask=torch.ones_like(prompts), logits_processor=LogitsProcessorList([choose])
    )


def _first_token(model: PreTrainedModel) -> int:
    size = vocabulary_size(model)
    for key in ("bos_token_id", "eos_token_id"):
        for config in (language_part(model).generation_config, model.config.get_text_config()):
            token = getattr(config, key, None)
            token = token[0] if isinstance(token, list) and token else token
            if isinstance(token, int) and 0 <= token < size:
                return token
    raise InputError(f"The model names no first or last token to start writing from. {ALTERNATIVE}")
