"""Is the quantized model good? It is compared with the original on text that calibration never saw."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from awq.quant.choices import W4A16
from awq.quant.metrics import Evaluation, Prediction, compare
from awq.quantize.report.agreement import MAX_KL, MIN_TOP1, Agreement
from awq.quantize.report.result import Result
from awq.support.messages import get_logger

logger = get_logger(__name__)

POSITIONS_AT_ONCE = 128  # a whole sample's logits would take gigabytes

MEASURES = ("KL divergence in nats", "Top-1 agreement", "Perplexity", "The original's perplexity")
MAX_PERPLEXITY_RATIO = 1.2
MAX_REFERENCE_PERPLEXITY = 1000  # trained models stay far below this on text in a language that they know


@torch.no_grad()
def judge(
    original_logits: Callable[[Tensor], Tensor],
    quantized_logits: Callable[[Tensor], Tensor],
    streams: Iterable[tuple[Tensor, Tensor, Tensor]],
) -> Evaluation:
    """Evaluate batches of token ids [B, T], each with the last block's output in the original and the result.

    The two functions are the rest of each model, from hidden states [1, t, H] to logits [1, t, V].
    """

    def predictions(ids: Tensor, original: Tensor, quantized: Tensor) -> Iterator[Prediction]:
        runs = (each.split(POSITIONS_AT_ONCE) for each in (quantized[:-1], original[:-1], ids[1:]))
        for ours, theirs, following in zip(*runs, strict=True):
            yield quantized_logits(ours[None])[0], original_logits(theirs[None])[0], following

    return compare(predictions(*sample) for batch in streams for sample in zip(*batch, strict=True))


def concerns(evaluation: Evaluation | Agreement) -> list[str]:
    """Why the model shouldn't be trusted yet, in sentences. None if it is good."""
    if isinstance(evaluation, Agreement):
        return [
            f"The {_running(each.label)} is {'above' if each.is_loss else 'below'} {each.limit:g}."
            for each in evaluation.measures
            if each.used > 1
        ]
    ratio = evaluation.perplexity / evaluation.reference_perplexity
    checks = {
        f"The KL divergence is above {MAX_KL}.": evaluation.kl > MAX_KL,
        f"The top-1 agreement is below {MIN_TOP1:.0%}.": evaluation.top1 < MIN_TOP1,
        f"The perplexity rose by more than {MAX_PERPLEXITY_RATIO - 1:.0%}.": ratio > MAX_PERPLEXITY_RATIO,
        "Even the original model can't predict this text, so it may be garbled or another tokenizer's.": (
            evaluation.reference_perplexity > MAX_REFERENCE_PERPLEXITY
        ),
    }
    return [concern for concern, applies in checks.items() if applies]


def figures(evaluation: Evaluation | Agreement) -> dict[str, str]:
    """For a table."""
    if isinstance(evaluation, Agreement):
        return {f"{each.label} ({each.note})": format(each.value, each.style) for each in evaluation.measures}
    return dict(zip(MEASURES, evaluation.spelled(), strict=True))


def advice(result: Result) -> str:
    finer = (
        "a larger size"
        if result.budget
        else "more bits, a smaller group size"
        if result.scheme == W4A16
        else "a scheme with more bits"
    )
    return f"Try more calibration text, {finer} or a higher effort, and check the model before you use it."


def float16_warning(result: Result) -> str | None:
    if not result.past_float16:
        return None
    return f"Run this model in bfloat16 or float32: float16 overflows, first at {result.past_float16[0]}."


def announce(result: Result) -> None:
    evaluation = result.evaluation
    if isinstance(evaluation, Agreement):
        judged = f"{evaluation.texts} held-out passages"
        measures = ", ".join(
            f"{_running(each.label)} {each.value:{each.style}} {each.note}" for each in evaluation.measures
        )
    else:
        judged = f"{evaluation.tokens} held-out tokens"
        measures = "KL {}, top-1 agreement {}, perplexity {} from {}".format(*evaluation.spelled())
    logger.info("Against the original, on %s (%s): %s.", judged, result.samples.held_out_origin, measures)
    if found := concerns(evaluation):
        logger.warning("The quantized model may be poor. %s %s", " ".join(found), advice(result))
    if warning := float16_warning(result):
        logger.warning("%s", warning)


def _running(label: str) -> str:
    """A label as it stands within a sentence."""
    return label if label[1].isupper() else label.lower()
