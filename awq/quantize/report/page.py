"""The figures of the report, arranged so that the page is as easy to read with 5,000 layers as with 30."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import jinja2

from awq.quant.metrics import spell_perplexity
from awq.quant.spec import WeightSpec
from awq.quantize.report import verdict
from awq.quantize.report.result import LayerError, Result, counted, grouped, pattern
from awq.support.version import version

SIGNATURE = '<meta name="generator" content="awq '
IN_BLOCK = re.compile(r"(.*?(?:^|\.)\d+)\.(.+)")  # a block's name ends at the first number
WORST_LAYERS = 10
CHART_QUANTILE = 0.98  # of the bars fit under the top, so that one outlier doesn't flatten the rest
ROUND_TOPS = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)


@dataclass(frozen=True)
class Spread:
    """Some layers' errors in brief."""

    count: int
    median: float
    worst: float
    baseline: float | None

    @classmethod
    def of(cls, layers: Sequence[LayerError]) -> "Spread":
        errors = [layer.error for layer in layers]
        baselines = [layer.baseline for layer in layers if layer.baseline is not None]
        return cls(len(layers), median(errors), max(errors), median(baselines) if baselines else None)


@dataclass(frozen=True)
class Strip:
    """A row of the chart: one kind of layer, with a bar for each block that has it."""

    kind: str
    overall: Spread
    bars: dict[str, Spread]


def render(result: Result) -> str:
    blocks: dict[str, list[LayerError]] = {}
    for layer in result.layers:
        blocks.setdefault(_split(layer.name)[0], []).append(layer)
    strips = _strips(result.layers)
    bars = [bar for strip in strips for bar in strip.bars.values()]
    top = _chart_top(bars)
    thin: dict[str, dict[str, int]] = {}
    for name, tokens in result.thin_experts.items():
        mixture, _, expert = name.rpartition(".")
        thin.setdefault(mixture, {})[expert] = tokens

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=_percent, counted=counted, perplexity=spell_perplexity, spread=Spread.of)
    return environment.get_template("page.html").render(
        version=version(),
        result=result,
        evaluation=result.evaluation,
        verdict=verdict,
        intervals=[each.partition(" (")[2].removesuffix(")") for each in verdict.figures(result.evaluation).values()],
        blocks=blocks,
        strips=strips,
        top=top,
        overflows=any(bar.median > top for bar in bars),
        worst=sorted(result.layers, key=lambda layer: -layer.error)[:WORST_LAYERS],
        skipped=grouped(result.skipped),
        thin=thin,
        allocation=_allocation(result.specs),
    )


def _split(name: str) -> tuple[str, str]:
    """The block's name, and the layer's within it."""
    match = IN_BLOCK.fullmatch(name)
    return (match[1], match[2]) if match else ("", name)


def _strips(layers: Sequence[LayerError]) -> list[Strip]:
    kinds: dict[str, dict[str, list[LayerError]]] = {}
    for layer in layers:
        block, within = _split(layer.name)
        kinds.setdefault(pattern(within), {}).setdefault(block, []).append(layer)
    return [
        Strip(
            kind,
            Spread.of([layer for alike in by_block.values() for layer in alike]),
            {block: Spread.of(alike) for block, alike in by_block.items()},
        )
        for kind, by_block in kinds.items()
    ]


def _allocation(specs: Mapping[str, WeightSpec]) -> dict[str, dict[str, WeightSpec]]:
    """The specs by kind of layer and by block, which is "" for an end. It is empty if they are all the same."""
    kinds: dict[str, dict[str, WeightSpec]] = {}
    for name, spec in specs.items() if len(set(specs.values())) > 1 else ():
        block, within = _split(name)
        kinds.setdefault(pattern(within), {})[block] = spec
    return kinds


def _chart_top(bars: Iterable[Spread]) -> float:
    heights = sorted(filter(math.isfinite, (max(bar.median, bar.baseline or 0) for bar in bars)))
    if not heights or (tallest := heights[int(CHART_QUANTILE * len(heights))]) <= 0:
        return 1.0
    decade = 10 ** math.floor(math.log10(tallest))
    return next((step * decade for step in ROUND_TOPS if step * decade >= tallest), tallest)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}" if share >= 0.01 else f"{share:.2%}"
