"""How far one model's predictions are from another's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from awq.errors import InputError

POSITIONS_AT_ONCE = 64  # bounds the fp32 copies of the logits
MAX_LOG_PERPLEXITY = 700.0  # beyond this, exp overflows a float
STUDENT_TERMS = (1.96, 2.372, 2.822, 2.556, 1.59)  # its 97.5% quantile, in powers of one over the degrees of freedom


Interval = tuple[float, float]
Prediction = tuple[Tensor, Tensor, Tensor]  # the model's logits [T, V], the reference's, and the next tokens [T]


@dataclass(frozen=True)
class Evaluation:
    """Means over all predicted positions. Each has a 95% interval, which takes two samples or more."""

    kl: float  # from the reference to the model, in nats
    top1: float  # share of positions where both rank the same token first, 0 to 1
    perplexity: float
    reference_perplexity: float
    tokens: int  # predicted positions
    kl_interval: Interval | None = None
    top1_interval: Interval | None = None
    perplexity_interval: Interval | None = None
    reference_perplexity_interval: Interval | None = None
    samples: tuple[tuple[int, float], ...] = field(default=(), repr=False)  # each one's positions, and its summed KL

    def spelled(self) -> tuple[str, str, str, str]:
        """The four figures for people to read, each with its interval."""
        return (
            _with_interval(self.kl, self.kl_interval, "{:.4f}".format),
            _with_interval(self.top1, self.top1_interval, "{:.1%}".format),
            _with_interval(self.perplexity, self.perplexity_interval, spell_perplexity),
            _with_interval(self.reference_perplexity, self.reference_perplexity_interval, spell_perplexity),
        )

    def kl_above(self, other: "Evaluation") -> Interval | None:
        """The interval of this KL less another model's on the same samples. It is much narrower than either's own."""
        pairs = zip(self.samples, other.samples, strict=True)
        return _interval([(count, ours - theirs) for (count, ours), (_, theirs) in pairs])


def compare(samples: Iterable[Iterable[Prediction]]) -> Evaluation:
    """Evaluate samples of text, each of which comes in runs of positions."""
    counts, totals = [], []
    for sample in samples:
        count, total = 0, torch.zeros(4, dtype=torch.float64, device="cpu")
        for logits, reference_logits, following in sample:
            runs = (each.split(POSITIONS_AT_ONCE) for each in (logits, reference_logits, following.to(logits.device)))
            total += torch.stack([_sums(*run) for run in zip(*runs, strict=True)]).cpu().double().sum(0)
            count += len(following)
            if total.isnan().any():
                which = "reference" if reference_logits.float().log_softmax(-1).isnan().any() else "quantized model"
                advice = "Check its weights." if logits.dtype == torch.float32 else "Try it on the CPU, in float32."
                raise InputError(f"The {which} gives NaN or infinite logits in {logits.dtype}. {advice}")
        counts.append(count)
        totals.append(total.tolist())

    def figure(index: int, finish: Callable[[float], float]) -> tuple[float, Interval | None]:
        sums = [(count, total[index]) for count, total in zip(counts, totals, strict=True)]
        interval = _interval(sums)
        return finish(_mean(sums)), interval and (finish(interval[0]), finish(interval[1]))

    kl, top1 = figure(0, lambda value: max(value, 0.0)), figure(1, lambda value: min(max(value, 0.0), 1.0))
    ours, theirs = (figure(index, lambda loss: math.exp(min(loss, MAX_LOG_PERPLEXITY))) for index in (2, 3))
    by_sample = tuple((count, total[0]) for count, total in zip(counts, totals, strict=True))
    return Evaluation(kl[0], top1[0], ours[0], theirs[0], sum(counts), kl[1], top1[1], ours[1], theirs[1], by_sample)


def spell_perplexity(value: float) -> str:
    return f"{value:,.2f}" if value < 1e5 else f"{value:.1e}"


def _with_interval(value: float, interval: Interval | None, spell: Callable[[float], str]) -> str:
    """Such as "0.0372 (0.0351 to 0.0393)"."""
    return spell(value) + (f" ({spell(interval[0])} to {spell(interval[1])})" if interval else "")


def _mean(sums: Sequence[tuple[int, float]]) -> float:
    return sum(total for _, total in sums) / sum(count for count, _ in sums)


def _interval(sums: Sequence[tuple[int, float]]) -> Interval | None:
    """Student's interval for a mean over positions, from each sample's count and sum.

    A sample's positions are alike, so the samples are what counts as independent.
    """
    if (freedom := len(sums) - 1) < 1:
        return None
    mean, positions = _mean(sums), sum(count for count, _ in sums)
    error = math.sqrt(sum((total - count * mean) ** 2 for count, total in sums) * len(sums) / freedom) / positions
    quantile = 12.71 if freedom == 1 else sum(term / freedom**power for power, term in enumerate(STUDENT_TERMS))
    return mean - quantile * error, mean + quantile * error


def _sums(logits: Tensor, reference_logits: Tensor, following: Tensor) -> Tensor:
    """KL, agreements and both negative log-likelihoods, summed over positions."""
    # Some models rule tokens out with a logit of minus infinity, which would turn their share of the KL into NaN.
    ours, theirs = (each.float().log_softmax(-1).clamp(min=-MAX_LOG_PERPLEXITY) for each in (logits, reference_logits))
    kl = (theirs.exp() * (theirs - ours)).sum()
    agreements = (ours.argmax(-1) == theirs.argmax(-1)).sum().float()
    return torch.stack([kl, agreements, *(-each.gather(1, following[:, None]).sum() for each in (ours, theirs))])
