"""A made-up run, for the tests of what is said about one."""

from dataclasses import replace

from support.tiny import token_ids

from awq.quant.metrics import Evaluation
from awq.quantize.calibration import Samples
from awq.quantize.report.result import LayerError, Result

GOOD = Evaluation(kl=0.039, top1=0.891, perplexity=15.29, reference_perplexity=14.68, tokens=2044)
PLAIN_ROUNDING = Evaluation(kl=0.225, top1=0.756, perplexity=18.29, reference_perplexity=14.68, tokens=2044)


def made_up(**changes):
    layers = [LayerError(f"model.layers.{block}.mlp.up_proj", 0.011 * (block + 1), 0.2) for block in range(3)]
    samples = Samples([token_ids(4, 8)], [token_ids(2, 8)], "a text file")
    result = Result("owner/name", {"Group size": "64"}, samples, GOOD, layers, {}, {}, 269_000_000, 112_000_000)
    return replace(result, **changes)
