"""Experts with biases, with gpt-oss's clamped gate, or with no gate, on every device."""

import math

import pytest
import torch
from support.every_plan import gpu_dtypes
from support.expert_kinds import KINDS, Mixture
from support.experts import PER_CHANNEL, assert_each_token_close, dense_stack
from support.matmuls import normal
from support.torch_limits import needs_compile

from awq.errors import InputError
from awq.ops import moe
from awq.ops.moe import reference

TOKENS = {"cpu": (1, 40), "cuda": (1, 7, 50, 200, 450)}  # on a GPU, one for each kernel

each_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


@each_kind
def test_the_reference_is_the_definition(kind):
    mixture = Mixture(*kind, 3, 32, 64)
    inputs = mixture.inputs(9, 2, torch.float32)
    found = reference.quantized_experts(*inputs, mixture.stack, mixture.activation)
    assert_each_token_close(found, mixture.expected(*inputs), torch.float32)


@each_kind
def test_kernels(device, dtype, kind):
    for sizes in [(192, 320, 64), (256, 128, 128), (72, 40, PER_CHANNEL)]:
        mixture = Mixture(*kind, 4, *sizes, device)
        for tokens in TOKENS[device]:
            mixture.check(tokens, 2, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer",
    [
        ("clamped_swiglu", True, 32, 2880, 2880, 64),
        ("clamped_swiglu", True, 8, 2880, 2880, 32),
        ("relu2", False, 32, 2688, 1856, 64),
    ],
    ids=str,
)
def test_real_sizes(layer):
    mixture = Mixture(*layer, "cuda")
    for tokens in (1, 16, 256, 2048):
        mixture.check(tokens, 4, gpu_dtypes()[-1])


@pytest.mark.parametrize("activation", ["clamped_swiglu", "relu2"])
def test_no_clamp_hides_a_nan(device, dtype, activation):
    for layer in range(1 if activation == "relu2" else 2):
        mixture = Mixture(activation, True, 1, 32, 32, 32, device)
        moe.unpack_biases(mixture.stack)[layer][0, 5] = math.nan
        assert moe.experts(*mixture.inputs(2, 1, dtype), mixture.stack, activation).isnan().all()


@each_kind
def test_gradients(device, kind):
    """In fp32, since rounding moves some sums across a clamp. On a GPU, only the backward pass is the usual one."""
    mixture = Mixture(*kind, 3, 64, 96, 32, device)
    x, indices, weights = mixture.inputs(9, 2, torch.float32)
    indices[0], indices[1, 0] = 2, -1
    leaves, seed = (x.requires_grad_(), weights.requires_grad_()), normal(9, 64, device=device, seed=1)
    results = moe.experts(x, indices, weights, mixture.stack, mixture.activation), mixture.expected(x, indices, weights)
    for found, expected in zip(*(torch.autograd.grad((y * seed).sum(), leaves) for y in results), strict=True):
        assert_each_token_close(found.flatten()[None], expected.flatten()[None], torch.float32)


@needs_compile
def test_biases_go_through_a_compiled_graph(device):
    mixture = Mixture("clamped_swiglu", True, 2, 32, 32, 32, device)
    x, *routing = mixture.inputs(3, 2, torch.float16)

    def run(x):
        return moe.experts(x, *routing, mixture.stack, mixture.activation)

    results = [each(x.requires_grad_()) for each in (run, torch.compile(run, backend="aot_eager", fullgraph=True))]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results), rtol=0, atol=0)


def test_bad_arguments_never_reach_a_kernel():
    gated, ungated = Mixture("silu", True, 2, 64, 32), Mixture("relu2", False, 2, 64, 32)
    stack, (x, *routing) = gated.stack, gated.inputs(3, 2, torch.float32)
    trained = stack._replace(down_bias=stack.down_bias.clone().requires_grad_())
    calls = {
        "not 1 layers": lambda: moe.pack([gated.experts[0][:1]], 1),
        "In expert 1": lambda: moe.pack([gated.experts[0], ungated.experts[0]], 2),
        "one for each layer": lambda: moe.pack(gated.experts, 2, gated.biases[1:]),
        "are floats": lambda: moe.pack(gated.experts, 2, [bias.int() for bias in gated.biases]),
        "with a gate": lambda: moe.experts(x, *routing, stack, "relu2"),
        "without a gate": lambda: moe.experts(x, *routing, ungated.stack),
        "`bias` must be": lambda: moe.experts(x, *routing, stack._replace(down_bias=stack.down_bias[:1])),
        "for their biases": lambda: moe.experts(x, *routing, trained),
        "not 'clamped_swiglu'": lambda: moe.experts(x, *routing, dense_stack(gated.experts), "clamped_swiglu"),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()


@each_kind
def test_a_cpu_may_round_the_inputs_of_both_matmuls(kind):
    mixture = Mixture(*kind, 4, 192, 320, 64)
    for tokens in (1, 40):
        inputs = mixture.inputs(tokens, 2, torch.float32)
        found, expected = moe.experts(*inputs, mixture.stack, mixture.activation, True), mixture.expected(*inputs)
        assert (found - expected).norm() < 2**-12 * expected.norm()
