"""How far one model's predictions are from another's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from awq.errors import InputError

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


def compare(predictions: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Evaluation:
    """Evaluate runs of positions: the model's logits [T, V], the reference's, and the tokens [T] that came next."""
    totals = torch.zeros(4, dtype=torch.float64, device="cpu")
    count = 0
    for logits, reference_logits, following in predictions:
        runs = (each.split(POSITIONS_AT_ONCE) for each in (logits, reference_logits, following.to(logits.device)))
        totals += torch.stack([_sums(*run) for run in zip(*runs, strict=True)]).cpu().double().sum(0)
        count += len(following)
        if totals.isnan().any():
            which = "reference" if reference_logits.float().log_softmax(-1).isnan().any() else "quantized model"
            advice = "Check its weights." if logits.dtype == torch.float32 else "Try it on the CPU, in float32."
            raise InputError(f"The {which} gives NaN or infinite logits in {logits.dtype}. {advice}")
    kl, top1, *losses = (totals / count).tolist()
    perplexity, reference_perplexity = (math.exp(min(loss, MAX_LOG_PERPLEXITY)) for loss in losses)
    return Evaluation(max(kl, 0.0), top1, perplexity, reference_perplexity, count)


def _sums(logits: Tensor, reference_logits: Tensor, following: Tensor) -> Tensor:
    """KL, agreements and both negative log-likelihoods, summed over positions."""
    # Some models rule tokens out with a logit of minus infinity, which would turn their share of the KL into NaN.
    ours, theirs = (each.float().log_softmax(-1).clamp(min=-MAX_LOG_PERPLEXITY) for each in (logits, reference_logits))
    kl = (theirs.exp() * (theirs - ours)).sum()
    agreements = (ours.argmax(-1) == theirs.argmax(-1)).sum().float()
    return torch.stack([kl, agreements, *(-each.gather(1, following[:, None]).sum() for each in (ours, theirs))])
