"""How far a quantized model's predictions are from the original's."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from awq.errors import InputError
from awq.models import text
from awq.models.checkpoint import Checkpoint
from awq.models.devices import DeviceLike, resolve_device
from awq.models.load import load_model, load_tokenizer
from awq.models.skeleton import parse_config
from awq.progress import progress

__all__ = ["Evaluation", "evaluate"]

logger = logging.getLogger(__name__)

POSITIONS_AT_ONCE = 64  # bounds the fp32 copies of the logits
MAX_LOG_PERPLEXITY = 700.0  # beyond this, exp overflows a float


@dataclass(frozen=True)
class Evaluation:
    """Means over all predicted positions."""

    kl: float  # from the reference to the model, in nats
    top1: float  # share of positions where both rank the same token first, 0 to 1
    perplexity: float
    reference_perplexity: float
    tokens: int  # predicted positions


def evaluate(
    model: str | Path,
    reference: str | Path,
    text_file: str | Path,
    *,
    samples: int = 16,
    seq_len: int = 1024,
    device: DeviceLike = None,
) -> Evaluation:
    """Compare two checkpoints on the first `samples * seq_len` tokens of a text file, with no special tokens.

    Both run in float32 on a CPU, and in 16 bits on a GPU.
    """
    device = resolve_device(device)
    checkpoints = Checkpoint(model), Checkpoint(reference)
    seq_len = text.fit_length(parse_config(checkpoints[1]), samples, seq_len)
    tokens = text.read_tokens(text_file, load_tokenizer(checkpoints[1]), samples * seq_len)
    candidate, original = (load_model(checkpoint, device, "fastest") for checkpoint in checkpoints)
    sizes = [text.vocabulary_size(each) for each in (candidate, original)]
    if sizes[0] != sizes[1]:
        raise InputError(
            f"{model} has a vocabulary of {sizes[0]} tokens and {reference} has {sizes[1]}. "
            "Give the model that it was quantized from as the reference."
        )
    text.check_vocabulary(original, tokens)
    if len(tokens) < samples * seq_len:
        logger.warning("%s has only %d of the %d tokens asked for.", text_file, len(tokens), samples * seq_len)
    rows = [row for batch in text.to_batches(tokens, seq_len) for row in batch.to(device) if len(row) > 1]
    return _compare(candidate, original, rows)


@torch.no_grad()
def _compare(model: nn.Module, reference: nn.Module, samples: list[Tensor]) -> Evaluation:
    totals = torch.zeros(4, dtype=torch.float64, device=samples[0].device)
    with progress("Evaluating", len(samples), "sample") as bar:
        for sample in samples:
            logits = [each(input_ids=sample[None], use_cache=False).logits[0, :-1] for each in (model, reference)]
            for part in zip(*(whole.split(POSITIONS_AT_ONCE) for whole in (*logits, sample[1:])), strict=True):
                totals += _sums(*part)
            if not totals.isfinite().all():
                which = "quantized model" if logits[1].isfinite().all() else "reference"
                raise InputError(f"The {which} gives NaN or infinite logits in {model.dtype}. Try it on the CPU.")
            bar.update()
    count = sum(len(sample) - 1 for sample in samples)
    kl, top1, *losses = (totals / count).tolist()
    perplexity, reference_perplexity = (math.exp(min(loss, MAX_LOG_PERPLEXITY)) for loss in losses)
    return Evaluation(max(kl, 0.0), top1, perplexity, reference_perplexity, count)


def _sums(logits: Tensor, reference_logits: Tensor, following: Tensor) -> Tensor:
    """KL, agreements and both negative log-likelihoods, summed over positions."""
    ours, theirs = logits.float().log_softmax(-1), reference_logits.float().log_softmax(-1)
    kl = (theirs.exp() * (theirs - ours)).sum()
    agreements = (ours.argmax(-1) == theirs.argmax(-1)).sum().float()
    return torch.stack([kl, agreements, *(-each.gather(1, following[:, None]).sum() for each in (ours, theirs))])
