import pytest
import torch

from awq.quantize.rounding import factorize, round_weight
from awq.quantize.scaling import SCALE_RANGE, search_scales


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
    feedback, cost = factorize(gram)
    assert torch.equal(feedback.triu(), torch.eye(256, device=device))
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


def test_refining_lowers_the_error(monkeypatch):
    weight, gram = problem("cpu")
    errors = []
    for sweeps in range(3):
        monkeypatch.setattr("awq.quantize.rounding.REFINING_SWEEPS", sweeps)
        errors.append(output_error(round_weight(weight, gram, 64).dequantize(), weight, gram))
    assert errors[0] > errors[1] > errors[2]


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
