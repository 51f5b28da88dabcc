"""What a decoder writes about its encoder's input. It is calibrated on that, as no data set gives its targets."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList

from awq.errors import InputError
from awq.hf.context import context_length
from awq.hf.tasks import Extra
from awq.quantize.inputs.batch import Batch
from awq.support.progress import progress

MAX_TOKENS = 128
MIN_TOKENS = 32  # in answer to a text, since many models would stop after a word or two


@torch.no_grad()
def with_answers(writer: Any, inputs: Sequence[Extra]) -> list[Batch]:
    """Samples from the model's own distribution, the same on every run. `writer` is a private copy, ready to run."""
    own, generator, batches = writer.generation_config, torch.Generator().manual_seed(0), []
    tokens = {
        key: getattr(own, key) for key in ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")
    }
    if tokens["decoder_start_token_id"] is None and tokens["bos_token_id"] is None:
        raise InputError("The model names no token that its decoder starts from. Set decoder_start_token_id.")

    def choose(input_ids: Tensor, logits: Tensor) -> Tensor:
        if logits.isnan().any():
            raise InputError(f"The model gives NaN in {writer.dtype}. Save it in bfloat16, or use --device cpu.")
        chosen = torch.multinomial(logits.softmax(-1).cpu(), 1, generator=generator)
        return torch.zeros_like(logits).scatter_(1, chosen.to(logits.device), 1.0)

    device = writer.get_input_embeddings().weight.device
    longest = min(MAX_TOKENS, context_length(writer.config) or MAX_TOKENS)
    with progress("Writing the decoder's text", len(inputs), "batch") as bar:
        for extra in inputs:
            (given,) = extra.values()
            # A batch of texts gets answers of one length, so that none is padded. A recording comes alone.
            is_text = not given.is_floating_point()
            length = min(max(given.shape[1], MIN_TOKENS), longest) if is_text else longest
            writer.generation_config = GenerationConfig(max_length=length, min_length=length * is_text, **tokens)
            given = given.to(device, None if is_text else writer.dtype)
            # Whisper's own method would add tokens, and take them out of what it returns.
            ids = GenerationMixin.generate(writer, given, logits_processor=LogitsProcessorList([choose]))
            batches.append(Batch(cast(Tensor, ids).cpu(), extra))
            bar.update()
    return batches
