from itertools import pairwise

import pytest
import torch

from awq.quant.grid import Grid
from awq.quant.spec import WeightSpec
from awq.quantize.options import EFFORTS
from awq.quantize.run.distributed import Workers
from awq.quantize.solve import hessian as hessians
from awq.quantize.solve.codes import round_to_nearest
from awq.quantize.solve.gptq import Gptq
from awq.quantize.solve.hessian import Statistics
from awq.quantize.solve.problem import Problem, pose
from awq.quantize.solve.rounding import solve
from awq.quantize.solve.scales import SCALE_RANGE, search_scales

GRID = Grid(WeightSpec(64))


def round_weight(weight, hessian, group_size, grids=16, sweeps=3, bits=4):
    grid = Grid(WeightSpec(group_size, bits))
    return Gptq(hessian[None].clone(), grid, grids, sweeps)(weight[None]).weight(0, grid)


def scales_for(weights, hessians, channels):
    return search_scales(Problem(weights, hessians, None, None), GRID, channels)


def solved(weight, hessian, metrics=None, effort="default", **options):
    statistics = Statistics(1, len(hessian), 0, hessian.device)
    statistics.hessian += hessian
    statistics.tokens += 1e9
    posed = pose(weight[None].clone(), statistics)
    return solve(posed, GRID, EFFORTS[effort], Workers(weight.device), metrics, **options).codes


def problem(device, outputs=48, inputs=256):
    """A weight, and the Hessian of correlated inputs with a few outlier channels."""
    generator = torch.Generator().manual_seed(0)
    weight, mixing, sizes = (torch.randn(n, inputs, generator=generator) for n in (outputs, inputs, 1))
    x = mixing * torch.logspace(0, -1.5, inputs)[:, None] * sizes.exp()
    hessian = x.T @ x
    return (weight * 0.02).to(device), (hessian + torch.eye(inputs) * 0.01 * hessian.diagonal().median()).to(device)


def output_error(found, weight, hessian):
    return float(((found - weight) @ hessian * (found - weight)).sum())


def nearest(weight, group_size):
    groups = weight.view(len(weight), -1, group_size)
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = (high - low) / 15
    return (((groups - low) / step).round() * step + low).flatten(1)


def test_the_factors_multiply_back(device):
    _, hessian = problem(device)
    work = hessian[None].clone()
    (feedback,), (cost,) = hessians.factorize(work)
    assert feedback.data_ptr() == work.data_ptr() and feedback.is_contiguous()
    assert torch.equal(feedback.tril(), torch.eye(256, device=device))
    assert (feedback.T * cost @ feedback - hessian).norm() < 1e-5 * hessian.norm()


@pytest.mark.parametrize("group_size", [32, 64, 128, 256])
def test_gptq_beats_rounding_to_nearest_by_far(device, group_size):
    weight, hessian = problem(device)
    rounded = round_weight(weight, hessian, group_size)
    assert (rounded.group_size, rounded.scales.dtype, rounded.q.device.type) == (group_size, torch.float16, device)
    assert rounded.q.max() == 15 and rounded.zeros.max() <= 15
    plain = output_error(nearest(weight, group_size), weight, hessian)
    assert output_error(rounded.dequantize(), weight, hessian) < 0.25 * plain
    assert torch.equal(round_weight(weight, hessian, group_size).q, rounded.q)


def test_each_further_bit_cuts_the_error_to_about_a_quarter(device):
    weight, hessian = problem(device)
    rounded = {bits: round_weight(weight, hessian, 64, bits=bits) for bits in range(3, 7)}
    assert all((each.bits, each.q.max()) == (bits, 2**bits - 1) for bits, each in rounded.items())
    errors = [output_error(each.dequantize(), weight, hessian) for each in rounded.values()]
    assert all(3.5 < more / less < 6 for more, less in pairwise(errors))


def test_more_grids_and_more_sweeps_each_lower_the_error():
    weight, hessian = problem("cpu")
    efforts = [(1, 0), (4, 0), (16, 0), (48, 0), (48, 1), (48, 2)]
    errors = [output_error(round_weight(weight, hessian, 64, *each).dequantize(), weight, hessian) for each in efforts]
    assert all(more > less for more, less in pairwise(errors))


def test_hessians_are_mirrored_and_reordered_band_by_band(device, monkeypatch):
    monkeypatch.setattr(hessians, "BAND", 100)
    hessian = problem(device)[1]
    hessian = (hessian + hessian.T) / 2
    assert torch.equal(hessians.mirror((hessian.tril() + torch.ones_like(hessian).triu(1))[None])[0], hessian)
    order = torch.randperm(256, generator=torch.Generator().manual_seed(0)).to(device)
    assert torch.equal(hessians.reorder(hessian[None].clone(), order[None])[0], hessian[order][:, order])


def test_stacked_problems_do_not_mix(device):
    weight, hessian = problem(device)
    problems = [(weight, hessian), (weight.flip(0) * 3, hessian.flip(0, 1)), (-weight, torch.eye(256, device=device))]
    weights, stacked = map(torch.stack, zip(*problems, strict=True))
    channels = torch.arange(256, device=device)
    scales = scales_for(weights, stacked, channels)
    found = Gptq(stacked, GRID, 16, 3)(weights).dequantize(GRID)
    for index, one in enumerate(problems):
        torch.testing.assert_close(
            scales[index], scales_for(one[0][None], one[1][None], channels)[0], rtol=1e-2, atol=0
        )
        alone = output_error(round_weight(*one, 64).dequantize(), *one)
        assert output_error(found[index], *one) == pytest.approx(alone, rel=0.05)


def test_rows_solved_in_pieces_come_out_as_well(device, monkeypatch):
    weight, hessian = problem(device)
    whole = output_error(solved(weight, hessian).dequantize(GRID)[0], weight, hessian)
    monkeypatch.setattr("awq.quantize.run.distributed.PIECE_VALUES", 2500)
    pieces = output_error(solved(weight, hessian).dequantize(GRID)[0], weight, hessian)
    assert pieces == pytest.approx(whole, rel=0.05)


def test_outputs_whose_errors_add_up_are_rounded_to_cancel(device):
    weight, hessian = problem(device, 96)
    readers = torch.randn(6, 64, generator=torch.Generator().manual_seed(1)).to(device)
    metric = readers.T @ readers + 0.1 * torch.eye(64, device=device)
    alone, together = (
        solved(weight, hessian, metrics).dequantize(GRID)[0] - weight
        for metrics in (None, {(16, 80): metric[None].clone()})
    )
    costs = [float((metric @ error[16:80] @ hessian * error[16:80]).sum()) for error in (alone, together)]
    assert costs[1] < 0.5 * costs[0]
    assert output_error(together[80:], 0, hessian) == pytest.approx(output_error(alone[80:], 0, hessian), rel=0.1)


def test_guarded_rows_are_never_worse_than_the_nearest(device):
    """Weights that lie on their grid lose nothing by rounding to nearest, and something on any clipped grid."""
    weight, hessian = problem(device)
    weight[::2] = round_to_nearest(weight[None, ::2], GRID).dequantize(GRID)[0]

    def row_errors(codes):
        error = codes.dequantize(GRID)[0] - weight
        return (error @ hessian * error).sum(1)

    plain = row_errors(round_to_nearest(weight[None], GRID))
    assert (row_errors(solved(weight, hessian, effort="fast")) > plain).any()
    guarded = row_errors(solved(weight, hessian, effort="fast", guarded=True))
    assert (guarded <= plain).all() and (guarded[1::2] < plain[1::2]).all()


@pytest.mark.parametrize("inputs", [8, 72, 200])
def test_per_channel_groups_may_have_any_length(inputs):
    weight, hessian = problem("cpu", 8, inputs)
    found = round_weight(weight, hessian, inputs).dequantize()
    assert output_error(found, weight, hessian) < output_error(nearest(weight, inputs), weight, hessian)


@pytest.mark.parametrize(
    ("group", "tolerance"),
    [
        (torch.zeros(32), 0),
        (torch.full((32,), 0.37), 1e-3),
        (torch.full((32,), -0.37), 1e-3),
        (torch.linspace(1, 2, 32), 0.1),  # all positive: the range must reach down to the zero point
        (torch.linspace(-2, -1, 32), 0.1),
        (torch.linspace(-1e-9, 1e-9, 32), 1.1e-9),  # the scale underflows fp16
        (torch.linspace(-1e-5, 1e-5, 32), 1.5e-6),  # the scale is a denormal in fp16
    ],
)
def test_degenerate_groups_get_sound_grids(device, group, tolerance):
    weight = group.repeat(8, 2).to(device)
    rounded = round_weight(weight, torch.eye(64, device=device), 32)
    assert (rounded.scales > 0).all() and rounded.scales.isfinite().all()
    assert (rounded.dequantize() - weight).abs().max() <= tolerance


def test_scales_lower_the_error(device):
    weight, hessian = problem(device)
    scales = scales_for(weight[None], hessian[None], torch.arange(256, device=device))[0]
    scaled = round_weight(weight * scales, hessian / scales / scales[:, None], 64).dequantize() / scales
    unscaled = round_weight(weight, hessian, 64).dequantize()
    assert output_error(scaled, weight, hessian) < 0.9 * output_error(unscaled, weight, hessian)


def test_channels_with_one_source_get_one_scale(device):
    scales = scales_for(*(each[None] for each in problem(device)), torch.arange(256, device=device) % 64 + 500).view(
        4, 64
    )
    assert torch.equal(scales, scales[:1].expand(4, 64))
    assert scales.max() > 1.5 * scales.min()


@pytest.mark.parametrize("zeroed", [slice(3, 4), slice(0, 64), slice(None)])
def test_zero_weights_give_scales_in_range(zeroed):
    weight, hessian = problem("cpu")
    weight[:, zeroed] = 0
    scales = scales_for(weight[None], hessian[None], torch.arange(256))
    assert torch.equal(scales.clamp(*SCALE_RANGE), scales)
