"""The transforms of W4A8 and W4A4, as the solver chooses them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.architectures import build
from support.checkpoints import logits, relative_error
from support.matmuls import normal
from support.solving import assert_same_weights, solve
from support.tiny import token_ids
from support.transformed import both_schemes

from awq.errors import InputError
from awq.formats.plain import FACTOR_DTYPE, QuantizedWeight, apply_factors
from awq.formats.transformed import INPUT_BITS
from awq.ops.kronecker.reference import highest_code, round_tokens
from awq.quant.choices import W4A4, W4A8
from awq.quant.spec import WeightSpec
from awq.quantize.options import EFFORTS
from awq.quantize.solve.codes import Codes
from awq.quantize.solve.rotate.error_model import rounding_energy
from awq.quantize.solve.rotate.flatquant import MAX_CONDITION, learn
from awq.quantize.solve.rotate.hadamard import SAFE_PEAK, TransformProblem, factor_sizes
from awq.quantize.solve.rotate.inputs import Inputs

SAMPLES = token_ids(32, 32).split(8)
LEARNING_ALONE = replace(EFFORTS["fast"], learns=True)


def one_block(architecture="llama", **settings):
    return build(architecture, num_hidden_layers=1, **settings).requires_grad_(False)


def error(found, original):
    unseen = token_ids(32, 32, seed=1)
    return relative_error(logits(found, unseen), logits(original, unseen))


def problem(tokens, bits=4, takes_scales=True):
    channels = torch.arange(tokens.shape[1]) if takes_scales else None
    return TransformProblem(
        normal(48, tokens.shape[1], seed=1),
        Inputs(tokens, tokens.abs().amax(0)),
        channels,
        WeightSpec(-1, input_bits=bits),
    )


@pytest.fixture
def no_rounding(monkeypatch):
    """Inputs pass as they are, and weights become codes of any value with scales in fp32."""

    def exactly(problem, *_):
        scales = torch.ones_like(problem.weight[..., :1])
        codes = Codes(problem.weight.double(), torch.zeros_like(scales), scales, scales[..., None][..., :0])
        return SimpleNamespace(codes=codes, errors=lambda *_: torch.zeros(1, 2))

    monkeypatch.setattr(
        "awq.quantize.solve.rotate.inputs.round_tokens", lambda x, *_: SimpleNamespace(dequantize=lambda: x)
    )
    monkeypatch.setattr("awq.quantize.solve.block.solve", exactly)
    monkeypatch.setattr(QuantizedWeight, "__post_init__", lambda _: None)
    monkeypatch.setattr("awq.quantize.solve.scales.SEARCH_DTYPE", torch.float32)
    monkeypatch.setattr(
        "awq.quantize.solve.fp32_block.rescaled", lambda weight, by: replace(weight, scales=weight.scales * by)
    )


@pytest.mark.parametrize(
    ("architecture", "effort", "settings"),
    [
        ("llama", "best", {}),
        ("llama", "fast", {"hidden_size": 192, "intermediate_size": 2144}),  # Paley's matrices, and Hartley's
        ("qwen2", "default", {}),
        ("gemma2", "default", {}),
        ("phi3", "fast", {}),
        ("gpt_neox", "default", {}),
    ],
)
def test_without_rounding_the_transformed_model_gives_the_original_logits(architecture, effort, settings, no_rounding):
    model = one_block(architecture, **settings)
    result = solve(model, effort=effort, samples=SAMPLES, scheme=W4A4)
    assert error(result.model, model) < 1e-4
    for name, weight in result.blocks[0].weights.items():  # so the transforms did something
        assert relative_error(weight.q.float(), weight.dequantize()) > 1, name


@both_schemes
def test_learned_transforms_beat_hadamard_ones(scheme, device):
    model = one_block()
    plain, learned = (solve(model, device, effort, SAMPLES, scheme=scheme) for effort in ("fast", LEARNING_ALONE))
    assert error(learned.model, model) < 0.95 * error(plain.model, model)
    for weight in learned.blocks[0].weights.values():
        factors = weight.transform.left, weight.transform.right
        assert 1.05 < max(torch.linalg.cond(factor.float()) for factor in factors) < 1.05 * MAX_CONDITION


def test_more_effort_and_more_bits_lose_less():
    model = one_block()
    runs = [("fast", W4A4), ("default", W4A4), ("best", W4A4), ("fast", W4A8)]
    errors = [error(solve(model, "cpu", effort, SAMPLES, scheme=scheme).model, model) for effort, scheme in runs]
    assert errors == sorted(errors, reverse=True)


def test_a_run_repeats_bit_for_bit(device):
    model, state = one_block(), torch.get_rng_state()
    first = solve(model, device, "best", SAMPLES, scheme=W4A4)
    second = solve(model, device, "best", SAMPLES, held_out=[token_ids(2, 9, seed=1)], scheme=W4A4)
    assert_same_weights(first.model, second.model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("effort", ["default", "best"])
def test_very_few_tokens_work(effort):
    model = one_block()
    found, ample = (solve(model, effort=effort, samples=each, scheme=W4A8) for each in ([token_ids(1, 2)], SAMPLES))
    assert error(found.model, model) < 4 * error(ample.model, model)


@pytest.mark.parametrize(
    ("parameter", "factor", "message"),
    [
        ("mlp.up_proj", 1e8, r"0\.mlp\.up_proj\. Its weights are too large"),
        ("post_attention_layernorm", 1e30, r"0\.mlp\.gate_proj\. Its inputs are NaN or overflow"),
        ("input_layernorm", torch.nan, r"0\.self_attn\.q_proj\. Its inputs are NaN"),
    ],
)
def test_nan_and_overflow_name_the_layer(parameter, factor, message):
    def edit(block):
        block.get_parameter(f"{parameter}.weight")[0] *= factor

    with pytest.raises(InputError, match=message):
        solve(one_block(), edit=edit, scheme=W4A4)


@pytest.mark.parametrize("inputs", [64, 576, 896, 1536, 4096, 4864, 11008, 13824, 14336, 18944, 28672, 29568])
def test_the_sizes_of_real_models_have_transforms(inputs):
    rows, columns = factor_sizes(inputs)
    assert rows * columns == inputs


@pytest.mark.parametrize("bits", INPUT_BITS.values())
def test_the_modelled_noise_is_that_of_the_kernels_rounding(bits):
    tokens = normal(64, 96) ** 3
    measured = (round_tokens(tokens, 0.7, bits).dequantize() - tokens).square().mean()
    torch.testing.assert_close(rounding_energy(tokens, 0.7, highest_code(bits)), measured)


def test_what_all_channels_share_is_not_gathered_into_one():
    for offset, is_plain in ((0, True), (3, False)):
        tokens = normal(512, 256) + offset
        _, left, right, _ = problem(tokens, takes_scales=False).hadamard()
        assert bool((right[0] > 0).all()) == is_plain
        assert apply_factors(tokens, left, right).abs().max() < 6 * tokens.square().mean().sqrt()


def test_no_scale_lifts_a_rare_peak_toward_overflow():
    """The peak lies in text that the sample missed, in a channel that is otherwise quiet."""
    tokens = normal(512, 64)
    tokens[:, 0] *= 1e-3
    peaks = tokens.abs().amax(0).index_fill(0, torch.tensor(0), SAFE_PEAK / 2)
    stage = TransformProblem(
        normal(48, 64, seed=1), Inputs(tokens, peaks), torch.arange(64), WeightSpec(-1, input_bits=4)
    )
    for candidate in (start := stage.hadamard(), learn(stage, start)):
        assert (peaks / candidate.scales).max() == SAFE_PEAK


@pytest.mark.parametrize("rate", [30, torch.inf])
def test_learning_that_goes_astray_is_dropped(rate, monkeypatch):
    stage = problem(normal(256, 64) * normal(64, seed=2).exp())
    start = stage.hadamard()
    found = learn(stage, start)
    assert found is not start and torch.equal(found.left, found.left.to(FACTOR_DTYPE).float())
    monkeypatch.setattr("awq.quantize.solve.rotate.flatquant.SCALE_RATE", rate)
    assert learn(stage, start) is start
