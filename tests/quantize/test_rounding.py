from itertools import pairwise

import pytest
import torch

from awq.quantize import gram as grams
from awq.quantize import scaling
from awq.quantize.effort import EFFORTS
from awq.quantize.rounding import Rounder, round_to_nearest
from awq.quantize.scaling import SCALE_RANGE
from awq.quantize.solver import Solver
from awq.quantize.statistics import Sums
from awq.quantize.team import Team


def round_weight(weight, gram, group_size, grids=16, sweeps=3):
    return Rounder(gram[None].clone(), group_size, grids, sweeps)(weight[None]).weight(0)


def search_scales(weight, gram, group_size, channels):
    return scaling.search_scales(weight[None], gram[None], group_size, channels)[0]


def solver_for(weight, gram, effort="default"):
    sums = Sums(1, len(gram), 0, gram.device)
    sums.gram += gram
    sums.tokens += 1e9
    return Solver(weight[None].clone(), sums, 64, EFFORTS[effort], Team())


def problem(device, outputs=48, inputs=256):
    """A weight, and the Gram matrix of correlated inputs with a few loud channels."""
    generator = torch.Generator().manual_seed(0)
    weight, mixing, loudness = (torch.randn(n, inputs, generator=generator) for n in (outputs, inputs, 1))
    x = mixing * torch.logspace(0, -1.5, inputs)[:, None] * loudness.exp()
    gram = x.T @ x
    return (weight * 0.02).to(device), (gram + torch.eye(inputs) * 0.01 * gram.diagonal().median()).to(device)


def output_error(found, weight, gram):
    return float(((found - weight) @ gram * (found - weight)).sum())


def nearest(weight, group_size):
    groups = weight.view(len(weight), -1, group_size)
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = (high - low) / 15
    return (((groups - low) / step).round() * step + low).flatten(1)


def test_the_factors_multiply_back(device):
    _, gram = problem(device)
    work = gram[None].clone()
    (feedback,), (cost,) = grams.factorize(work)
    assert feedback.data_ptr() == work.data_ptr() and feedback.is_contiguous()
    assert torch.equal(feedback.tril(), torch.eye(256, device=device))
    assert (feedback.T * cost @ feedback - gram).norm() < 1e-5 * gram.norm()


@pytest.mark.parametrize("group_size", [32, 64, 128, 256])
def test_error_feedback_beats_rounding_to_nearest_by_far(device, group_size):
    weight, gram = problem(device)
    rounded = round_weight(weight, gram, group_size)
    assert (rounded.group_size, rounded.scales.dtype, rounded.q.device.type) == (group_size, torch.float16, device)
    assert rounded.q.max() == 15 and rounded.zeros.max() <= 15
    plain = output_error(nearest(weight, group_size), weight, gram)
    assert output_error(rounded.dequantize(), weight, gram) < 0.25 * plain
    assert torch.equal(round_weight(weight, gram, group_size).q, rounded.q)


def test_more_grids_and_more_sweeps_each_lower_the_error():
    weight, gram = problem("cpu")
    efforts = [(1, 0), (4, 0), (16, 0), (48, 0), (48, 1), (48, 2)]
    errors = [output_error(round_weight(weight, gram, 64, *each).dequantize(), weight, gram) for each in efforts]
    assert all(more > less for more, less in pairwise(errors))


def test_gram_matrices_are_mirrored_and_reordered_band_by_band(device, monkeypatch):
    monkeypatch.setattr(grams, "BAND", 100)
    gram = problem(device)[1]
    gram = (gram + gram.T) / 2
    assert torch.equal(grams.mirror((gram.tril() + torch.ones_like(gram).triu(1))[None])[0], gram)
    order = torch.randperm(256, generator=torch.Generator().manual_seed(0)).to(device)
    assert torch.equal(grams.reorder(gram[None].clone(), order[None])[0], gram[order][:, order])


def test_stacked_problems_do_not_mix(device):
    weight, gram = problem(device)
    problems = [(weight, gram), (weight.flip(0) * 3, gram.flip(0, 1)), (-weight, torch.eye(256, device=device))]
    weights, stacked = map(torch.stack, zip(*problems, strict=True))
    channels = torch.arange(256, device=device)
    scales = scaling.search_scales(weights, stacked, 64, channels)
    found = Rounder(stacked, 64, 16, 3)(weights).dequantize()
    for index, one in enumerate(problems):
        torch.testing.assert_close(scales[index], search_scales(*one, 64, channels), rtol=1e-2, atol=0)
        alone = output_error(round_weight(*one, 64).dequantize(), *one)
        assert output_error(found[index], *one) == pytest.approx(alone, rel=0.05)


def test_rows_solved_in_pieces_come_out_as_well(device, monkeypatch):
    weight, gram = problem(device)
    whole = output_error(solver_for(weight, gram).round().dequantize()[0], weight, gram)
    monkeypatch.setattr("awq.quantize.team.PIECE_VALUES", 2500)
    pieces = output_error(solver_for(weight, gram).round().dequantize()[0], weight, gram)
    assert pieces == pytest.approx(whole, rel=0.05)


def test_outputs_whose_errors_add_up_are_rounded_to_cancel(device):
    weight, gram = problem(device, 96)
    readers = torch.randn(6, 64, generator=torch.Generator().manual_seed(1)).to(device)
    metric = readers.T @ readers + 0.1 * torch.eye(64, device=device)
    alone, together = (
        solver_for(weight, gram).round(metrics).dequantize()[0] - weight
        for metrics in (None, {(16, 80): metric[None].clone()})
    )
    costs = [float((metric @ error[16:80] @ gram * error[16:80]).sum()) for error in (alone, together)]
    assert costs[1] < 0.5 * costs[0]
    assert output_error(together[80:], 0, gram) == pytest.approx(output_error(alone[80:], 0, gram), rel=0.1)


def test_guarded_rows_are_never_worse_than_the_nearest(device):
    """Weights that lie on their grid lose nothing by rounding to nearest, and something on any clipped grid."""
    weight, gram = problem(device)
    weight[::2] = round_to_nearest(weight[None, ::2], 64).dequantize()[0]

    def row_errors(codes):
        error = codes.dequantize()[0] - weight
        return (error @ gram * error).sum(1)

    plain = row_errors(round_to_nearest(weight[None], 64))
    assert (row_errors(solver_for(weight, gram, "fast").round()) > plain).any()
    guarded = row_errors(solver_for(weight, gram, "fast").round(guarded=True))
    assert (guarded <= plain).all() and (guarded[1::2] < plain[1::2]).all()


@pytest.mark.parametrize("inputs", [8, 72, 200])
def test_per_channel_groups_may_have_any_length(inputs):
    weight, gram = problem("cpu", 8, inputs)
    found = round_weight(weight, gram, inputs).dequantize()
    assert output_error(found, weight, gram) < output_error(nearest(weight, inputs), weight, gram)


@pytest.mark.parametrize(
    ("group", "tolerance"),
    [
        (torch.zeros(32), 0),
        (torch.full((32,), 0.37), 1e-3),
        (torch.full((32,), -0.37), 1e-3),
        (torch.linspace(1, 2, 32), 0.1),  # all positive: the range must reach down to the zero point
        (torch.linspace(-2, -1, 32), 0.1),
        (torch.linspace(-1e-9, 1e-9, 32), 1.1e-9),  # the step underflows fp16
        (torch.linspace(-1e-5, 1e-5, 32), 1.5e-6),  # the step is a denormal in fp16
    ],
)
def test_degenerate_groups_get_sound_grids(device, group, tolerance):
    weight = group.repeat(8, 2).to(device)
    rounded = round_weight(weight, torch.eye(64, device=device), 32)
    assert (rounded.scales > 0).all() and rounded.scales.isfinite().all()
    assert (rounded.dequantize() - weight).abs().max() <= tolerance


def test_scales_lower_the_error(device):
    weight, gram = problem(device)
    scales = search_scales(weight, gram, 64, torch.arange(256, device=device))
    scaled = round_weight(weight * scales, gram / scales / scales[:, None], 64).dequantize() / scales
    unscaled = round_weight(weight, gram, 64).dequantize()
    assert output_error(scaled, weight, gram) < 0.9 * output_error(unscaled, weight, gram)


def test_channels_with_one_source_get_one_scale(device):
    scales = search_scales(*problem(device), 64, torch.arange(256, device=device) % 64 + 500).view(4, 64)
    assert torch.equal(scales, scales[:1].expand(4, 64))
    assert scales.max() > 1.5 * scales.min()


@pytest.mark.parametrize("zeroed", [slice(3, 4), slice(0, 64), slice(None)])
def test_zero_weights_give_scales_in_range(zeroed):
    weight, gram = problem("cpu")
    weight[:, zeroed] = 0
    scales = search_scales(weight, gram, 64, torch.arange(256))
    assert torch.equal(scales.clamp(*SCALE_RANGE), scales)
