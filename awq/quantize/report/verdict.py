"""Is the quantized model good? It is compared with the original on text that calibration never saw."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from awq.quant.choices import W4A16
from awq.quant.metrics import Evaluation, Prediction, compare
from awq.quantize.report.result import Result
from awq.support.messages import get_logger

logger = get_logger(__name__)

POSITIONS_AT_ONCE = 128  # a whole sample's logits would take gigabytes

# Each lies between what calibrated methods and plain rounding give on a small model: see docs/benchmarks.md.
MAX_KL = 0.15
MIN_TOP1 = 0.78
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


def concerns(evaluation: Evaluation) -> list[str]:
    """Why the model shouldn't be trusted yet, in sentences. None if it is good."""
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
    logger.info(
        "Against the original, on %d held-out tokens (%s): KL %s, top-1 agreement %s, perplexity %s from %s.",
        evaluation.tokens,
        result.samples.held_out_origin,
        *evaluation.spelled(),
    )
    if found := concerns(evaluation):
        logger.warning("The quantized model may be poor. %s %s", " ".join(found), advice(result))
    if warning := float16_warning(result):
        logger.warning("%s", warning)
