"""The result of a run whose blocks are all finished."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor, nn

from awq.hf.export.regroup import stored_config
from awq.hf.tasks import Task, judged_task, pooled_token, run
from awq.hf.tree import is_within
from awq.quant.blocks import TYPES
from awq.quant.metrics import Evaluation
from awq.quantize.calibration import Samples
from awq.quantize.inputs.batch import Batch
from awq.quantize.inputs.pictured import text_start
from awq.quantize.job import BlockRecord, Job
from awq.quantize.plan import Plan
from awq.quantize.planner import SERVED_DENSE
from awq.quantize.report import verdict
from awq.quantize.report.agreement import Agreement, agreement
from awq.quantize.report.result import LayerError, Result, grouped
from awq.quantize.run.source import Source, load_streaming
from awq.quantize.sharding import allowed_sizes
from awq.quantize.solve.streams import Streams
from awq.quantize.trace.blocks import find_blocks
from awq.quantize.units import ASKED, ROUTER, TABLE, nothing_to_quantize
from awq.support.messages import alternatives, get_logger, listing

logger = get_logger(__name__)


def assess(
    job: Job,
    samples: Samples,
    records: Sequence[BlockRecord],
    held_out: Sequence[Streams] | None,
    load_result: Callable[[], Source],
) -> Result:
    """`held_out` are the streams of the held-out batches after the last block, unless the result has changed since."""
    evaluation, skipped = _evaluate(job, samples, held_out, load_result), _skipped(job, records)
    recipe = job.plan.recipe
    layers = [LayerError(name, *error) for record in records for name, error in record.errors.items()]
    settings = {**_describe_format(job), **_describe_ends(job.plan), "Effort": job.effort.name}
    if sizes := allowed_sizes(job.model.config, job.plan):
        settings["Tensor-parallel sizes"] = alternatives(sizes)
        logger.info("vLLM's own kernels can run it at a tensor-parallel size of %s.", alternatives(sizes))
    if job.checkpoint.adapter:
        settings["Adapter"] = "the source's LoRA adapter is merged in"
    thin = {name: tokens for record in records for name, tokens in record.thin_experts.items()}
    _log_exceptions(skipped, thin, dict.fromkeys(name for record in records for name in record.unscaled))
    return Result(
        job.checkpoint.name,
        settings,
        samples,
        evaluation,
        layers,
        skipped,
        thin,
        job.checkpoint.weight_bytes,
        scheme=recipe.default.scheme,
        past_float16=[name for record in records for name in record.past_float16],
        specs={name: recipe.of(name) for name in quantized_layers(job, records)},
        budget=job.plan.budget,
        mix=job.options.mix,
        task=judged_task(job.checkpoint, job.model),
    )


def quantized_layers(job: Job, records: Sequence[BlockRecord]) -> list[str]:
    return [*job.ends, *(name for record in records for name in record.errors)]


def _describe_format(job: Job) -> dict[str, str]:
    plan = job.plan
    if plan.is_gguf:
        used = set(map(plan.spec, plan.units))
        types = ", ".join(name for name, spec in TYPES.items() if spec in used)
        return {"Format": f"GGUF {job.options.mix or ''}".strip(), "Tensor types": types}
    stored = stored_config(plan.config, plan.inputs())
    return stored.describe() | (
        {} if stored == plan.config else {"Scales": "one for each output, repeated in its groups"}
    )


def _describe_ends(plan: Plan) -> dict[str, str]:
    """A row for each end that is quantized."""
    embedding, head, are_tied = plan.ends
    labels = {embedding: "Embedding and head"} if are_tied else {embedding: "Embedding", head: "Head"}
    return {label: f"{plan.spec(name).bits} bits" for name, label in labels.items() if name}


def _evaluate(
    job: Job, samples: Samples, held_out: Sequence[Streams] | None, load_result: Callable[[], Source]
) -> Evaluation | Agreement:
    task = judged_task(job.checkpoint, job.model)
    if task is Task.GENERATION and job.is_plain_chain and held_out is not None and not samples.extras:
        with job.exactly():
            streams = [(ids, *pair) for ids, pair in zip(samples.held_out, held_out, strict=True)]
            chain = job.runnable_chain()
            return verdict.judge(chain.logits, (job.with_quantized_ends(chain) if job.ends else chain).logits, streams)
    # Where blocks share keys or the like, both streams had the original's, which flatters the result. So run it.
    models = [load_streaming(job.model, source, job.device) for source in (job.source, load_result())]

    def outputs(batches: Iterable[Batch]) -> Iterator[tuple[Batch, Tensor, Tensor]]:
        for batch in batches:
            original, quantized = (run(model, task, batch.ids.to(job.device), batch.extra) for model in models)
            yield batch, original, quantized

    def predictions() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """A row at a time where it can be, since a batch's logits take gigabytes."""
        rows = ([Batch(row, {}) for row in each.ids.split(1)] if not each.extra else [each] for each in samples.unseen)
        for (ids, _), original, quantized in outputs(batch for some in rows for batch in some):
            start = text_start(job.model, ids[0]) if samples.extras else 0
            yield ids[:, start:], original[:, start:], quantized[:, start:]

    with job.exactly():
        if task is Task.GENERATION or task.decodes:
            return verdict.judge(nn.Identity(), nn.Identity(), predictions())
        return agreement(task, outputs(samples.unseen), pooled_token(job.checkpoint, job.model))


def _skipped(job: Job, records: Sequence[BlockRecord]) -> dict[str, str]:
    """All modules of the blocks that keep their matrices, and why."""
    unreached = find_blocks(job.model).keys() - job.blocks()
    skipped = {
        **job.plan.skipped,
        **{name: "no token reaches it" for name in job.plan.units if any(is_within(name, each) for each in unreached)},
        **{name: reason for record in records for name, reason in record.skipped.items()},
    }
    if job.plan.units.keys() <= skipped.keys():
        raise nothing_to_quantize(job.model, skipped)
    # A resumed run keeps the blocks that it has, even if an earlier release planned them otherwise.
    return {name: reason for name, reason in skipped.items() if not any(name in each.errors for each in records)}


def _log_exceptions(skipped: dict[str, str], thin_experts: dict[str, int], unscaled: dict[str, None]) -> None:
    for (pattern, reason), names in grouped(skipped).items():
        level = logging.INFO if reason in (ASKED, ROUTER, TABLE, SERVED_DENSE) else logging.WARNING
        logger.log(level, "Skipped %s: %s.", pattern if len(names) > 1 else names[0], reason)
    if thin_experts:
        logger.info("Few calibration tokens reached %s.", listing(thin_experts))
    if unscaled:
        logger.info("No earlier weight can take a scale for %s, so they were rounded unscaled.", listing(unscaled))
