import logging
import math
from dataclasses import replace

import pytest
import torch
from support.results import GOOD, PLAIN_ROUNDING, made_up
from support.runs import quantize_folder
from support.tiny import save_tiny, tiny_model
from torch.nn import functional

from awq.errors import InputError
from awq.evaluate import evaluate
from awq.quant.metrics import compare
from awq.quantize.report import verdict


def figures(evaluation):
    return list(vars(evaluation).values())[:5]


def streams(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    original, noise = torch.randn(2, 2, 300, 16, generator=generator).to(device)
    return torch.randint(16, (2, 300), generator=generator), original, original + 0.3 * noise


def test_the_figures_match_their_definitions_and_the_tail_sees_only_slices(device):
    def tail(hidden):
        assert hidden.shape[:2].numel() <= verdict.POSITIONS_AT_ONCE
        return 2 * hidden

    ids, original, quantized = streams(device)
    result = verdict.judge(tail, tail, [(ids, original, quantized)])
    theirs, ours = (2 * each[:, :-1].flatten(0, 1).cpu() for each in (original, quantized))
    kl = functional.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    top1 = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    perplexities = [functional.cross_entropy(each, ids[:, 1:].flatten()).exp() for each in (ours, theirs)]
    assert figures(result) == pytest.approx([*torch.stack([kl, top1, *perplexities]).tolist(), 598], 1e-4)


def test_a_token_that_the_model_rules_out_changes_nothing():
    tails = (lambda hidden: functional.pad(hidden, (0, 1), value=-torch.inf), torch.clone)
    padded, plain = (figures(verdict.judge(tail, tail, [streams()])) for tail in tails)
    assert padded == pytest.approx(plain)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("stream", "blamed"), [(1, "reference"), (2, "quantized model")])
def test_broken_logits_are_blamed_on_their_model(value, stream, blamed):
    batch = streams()
    batch[stream][1, 200, 3] = value
    with pytest.raises(InputError, match=f"The {blamed} gives NaN"):
        verdict.judge(torch.clone, torch.clone, [batch])


@pytest.mark.parametrize(
    "field", [{"kl": 0.225}, {"top1": 0.756}, {"perplexity": 18.29}, {"reference_perplexity": 5e3}]
)
def test_each_figure_is_a_concern_alone(field):
    assert len(verdict.concerns(replace(GOOD, **field))) == 1


@pytest.mark.parametrize(("result", "levels"), [(GOOD, ["INFO"]), (PLAIN_ROUNDING, ["INFO", "WARNING"])])
def test_the_figures_are_always_given_and_bad_ones_warn(caplog, result, levels):
    with caplog.at_level(logging.INFO, "awq"):
        verdict.announce(made_up(evaluation=result))
    assert [record.levelname for record in caplog.records] == levels
    assert f"KL {result.kl:.4f}, top-1 agreement {result.top1:.1%}, perplexity {result.perplexity} from" in caplog.text


@pytest.mark.parametrize(
    ("effort", "model_type", "settings"),
    [("fast", "gemma2", {"final_logit_softcapping": 2.0}), ("default", "granite", {"logits_scaling": 0.5})],
)
def test_a_runs_figures_are_those_of_its_saved_checkpoint(tmp_path, effort, model_type, settings):
    source = save_tiny(tmp_path / "source", tiny_model(model_type, **settings).bfloat16())
    result = quantize_folder(source, tmp_path / "out", effort=effort)
    held_out = torch.cat(result.samples.held_out)
    saved = evaluate(tmp_path / "out", source, held_out, samples=len(held_out), seq_len=held_out.shape[1], device="cpu")
    assert figures(result.evaluation) == pytest.approx(figures(saved), rel=2e-3)


def test_an_interval_holds_the_true_mean_19_times_in_20():
    """Each sample has a level of its own, so its positions are far from independent."""
    generator, following = torch.Generator().manual_seed(0), torch.zeros(4, dtype=torch.long)

    def sample():
        chance = (-1 - torch.rand(1, generator=generator)).exp().expand(4)  # its loss is 1 to 2 nats
        scores = torch.stack([chance, 1 - chance], dim=1).log()
        return [(scores, scores, following)]

    intervals = [compare(sample() for _ in range(8)).perplexity_interval for _ in range(400)]
    assert 0.92 < sum(low < math.exp(1.5) < high for low, high in intervals) / 400 < 0.98
    assert compare([sample()]).perplexity_interval is None
