"""How far the result's outputs are from the original's, for a model that predicts no next token."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from awq.errors import InputError
from awq.hf.tasks import Task
from awq.quantize.inputs.batch import Batch
from awq.quantize.inputs.framed import UNMASKED

# Small trained models meet each of these with calibration, and plain rounding takes an embedder well below its own.
MIN_COSINE, MIN_CORRELATION, MIN_SAME_ORDER = 0.98, 0.98, 0.93
MAX_KL, MIN_TOP1 = 0.15, 0.78  # over a vocabulary; a language model has these too
MAX_LABEL_KL, MIN_SAME_LABEL = 0.03, 0.93


class Measure(NamedTuple):
    """A figure whose ideal is 0 if it is a loss, and otherwise 1."""

    label: str
    value: float
    limit: float
    note: str
    style: str = ".4f"
    is_loss: bool = False

    @property
    def used(self) -> float:
        """The share of the allowed loss."""
        return self.value / self.limit if self.is_loss else (1 - self.value) / (1 - self.limit)


@dataclass(frozen=True)
class Agreement:
    measures: tuple[Measure, ...]
    texts: int

    @property
    def kl(self) -> float | None:
        return next((measure.value for measure in self.measures if measure.is_loss), None)


def agreement(task: Task, outputs: Iterable[tuple[Batch, Tensor, Tensor]], pooled_token: int | None) -> Agreement:
    """From each batch with the original's output and the result's. Embeddings are `pooled_token`'s, or the mean."""
    rows: list[Tensor] = []
    texts = 0
    for batch, *both in outputs:
        pair, texts = torch.stack(both).float(), texts + len(batch.ids)
        if not pair.isfinite().all():
            raise InputError(f"The model's outputs are NaN or infinite in {both[0].dtype}. Check its weights.")
        if task is Task.EMBEDDING:
            pair = pair.mean(2) if pooled_token is None else pair[:, :, pooled_token]
        elif (labels := batch.extra.get("labels")) is not None:
            pair = pair[:, labels != UNMASKED]
        rows.append((pair if task in (Task.EMBEDDING, Task.SCORING) else _distances(*pair.flatten(1, -2))).cpu())
    joined = torch.cat(rows, 1).double()
    if task is Task.EMBEDDING:
        return Agreement(_of_embeddings(*F.normalize(joined, dim=-1)), texts)
    return Agreement(_of_scores(*joined.flatten(1)) if task is Task.SCORING else _of_labels(task, *joined), texts)


def _distances(original: Tensor, quantized: Tensor) -> Tensor:
    """[2, n] from logits [n, choices]: the KL, and whether the first choice is the same."""
    theirs, ours = original.log_softmax(-1), quantized.log_softmax(-1)
    return torch.stack([(theirs.exp() * (theirs - ours)).sum(-1), (theirs.argmax(-1) == ours.argmax(-1)).float()])


def _of_labels(task: Task, kl: Tensor, is_same: Tensor) -> tuple[Measure, ...]:
    has_labels = task in (Task.CLASSIFICATION, Task.TAGGING)  # among few choices, a model has less room to differ
    max_kl, min_same = (MAX_LABEL_KL, MIN_SAME_LABEL) if has_labels else (MAX_KL, MIN_TOP1)
    counted = {Task.CLASSIFICATION: "texts", Task.TAGGING: "tokens", Task.FILLING: "masked tokens"}.get(task)
    return (
        Measure("KL divergence", max(0.0, float(kl.mean())), max_kl, "nats", is_loss=True),
        Measure("Top-1 agreement", float(is_same.mean()), min_same, f"of {counted or 'starts and ends'}", ".1%"),
    )


def _of_embeddings(original: Tensor, quantized: Tensor) -> tuple[Measure, ...]:
    """Some models' embeddings all point one way, so their cosine alone would look good at any loss."""
    first, second = _pairs(len(original))
    similarities = [(each @ each.T)[first, second] for each in (original, quantized)]
    return (
        Measure("Cosine similarity", float((original * quantized).sum(1).mean()), MIN_COSINE, "to the original's"),
        Measure("Correlation", _correlation(*similarities), MIN_CORRELATION, "of the similarities of texts"),
    )


def _of_scores(original: Tensor, quantized: Tensor) -> tuple[Measure, ...]:
    first, second = _pairs(len(original))
    theirs, ours = ((each[first] - each[second]).sign() for each in (original, quantized))
    same_order = 1 - float((theirs != ours).sum()) / max(1, len(first))
    return (
        Measure("Correlation", _correlation(original, quantized), MIN_CORRELATION, "of the scores"),
        Measure("Agreement in order", same_order, MIN_SAME_ORDER, "of pairs of texts", ".1%"),
    )


def _pairs(count: int) -> Tensor:
    return torch.triu_indices(count, count, 1, device="cpu")


def _correlation(one: Tensor, other: Tensor) -> float:
    """It is 0 where there is nothing to correlate, so that too little text can't look like a good result."""
    return float(F.cosine_similarity(one - one.mean(), other - other.mean(), dim=0, eps=1e-30))
