"""The mixture-of-experts op on every device. cpu_engine_checks.py runs it on each instruction set."""

import functools
import importlib
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.cpu_checks import poisoned_outputs
from support.every_plan import gpu_dtypes
from support.experts import (
    PER_CHANNEL,
    Layer,
    assert_each_token_close,
    check_route,
    dense_stack,
    expected_outputs,
    random_experts,
    random_routing,
)
from support.matmuls import assert_same_weight, normal
from support.torch_limits import needs_compile
from torch.nn import functional

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops import dispatch, moe
from awq.ops.moe import dense, reference
from awq.quant.choices import BITS
from awq.quant.spec import Shape, WeightSpec

INT32 = torch.iinfo(torch.int32)
SHAPES = [  # experts, top k, hidden, intermediate, group
    (8, 2, 256, 384, 128),
    (4, 1, 128, 128, 64),
    (6, 3, 192, 320, 64),
    (16, 8, 96, 160, 32),
    (5, 5, 160, 96, PER_CHANNEL),
    (3, 2, 72, 40, PER_CHANNEL),
    (60, 4, 32, 32, 32),
    (256, 8, 64, 32, 32),
    (1, 1, 640, 256, PER_CHANNEL),
]
TOKENS = {"cpu": (1, 5, 40), "cuda": (1, 2, 7, 8, 9, 16, 17, 33, 64, 65, 130, 257, 1000, 3001)}

layer_of = functools.lru_cache(maxsize=2)(Layer)


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request, device):
    if device == "cuda" and request.param not in gpu_dtypes():
        pytest.skip("Turing has no bf16")
    return request.param


@pytest.fixture
def kernels_only():
    """A fallback would test the reference against itself."""
    before = dispatch.slow_calls()
    with poisoned_outputs():
        yield
    assert dispatch.slow_calls() == before


@pytest.fixture
def layer(device):
    return layer_of(8, 256, 384, 128, device)


def test_the_reference_is_the_definition():
    experts = random_experts(3, 32, 64)
    x, weights, indices = normal(3, 32), normal(3, 2, seed=1), torch.tensor([[2, 0], [1, 1], [3, 0]])
    expected = torch.zeros(3, 32)
    for token, choice in [(0, 0), (0, 1), (1, 0), (1, 1), (2, 1)]:
        gate, up, down = (weight.dequantize() for weight in experts[indices[token, choice]])
        expected[token] += weights[token, choice] * down @ (functional.silu(gate @ x[token]) * (up @ x[token]))
    stack = moe.pack(experts, 3)
    found = reference.quantized_experts(x, indices, weights, stack, "silu")
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(device, shape, dtype, kernels_only):
    count, top_k, *sizes = shape
    layer = layer_of(count, *sizes, device)
    for tokens in TOKENS[device]:
        layer.check(*layer.inputs(tokens, top_k, dtype, seed=tokens), "gelu_tanh" if tokens % 5 == 0 else "silu")


@pytest.mark.parametrize("bits", [bits for bits in BITS if bits != 4])
def test_other_widths(device, bits, dtype, kernels_only):
    for group in (32, 64, 128):
        layer = Layer(4, 256, 384, group, device, bits)
        for tokens in {"cpu": (1, 40), "cuda": (1, 7, 50, 200, 450)}[device]:
            layer.check(*layer.inputs(tokens, 2, dtype, seed=tokens))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(4, 2, 4096, 14336, 128), (128, 8, 2048, 768, 128), (60, 4, 2048, 1408, 64)], ids=str
)
def test_real_sizes(shape, kernels_only):
    count, top_k, *sizes = shape
    layer = Layer(count, *sizes, "cuda")
    for tokens in (1, 4, 16, 50, 256, 2048):
        layer.check(*layer.inputs(tokens, top_k, gpu_dtypes()[-1], seed=tokens))


@pytest.mark.gpu
def test_more_choices_than_16_bits_count(kernels_only):
    layer = Layer(16, 64, 64, 32, "cuda")
    layer.check(*layer.inputs(70_000, 8, torch.float16))


def test_gate_and_down_may_differ_in_their_groups(device, dtype, kernels_only):
    firsts, lasts = (random_experts(3, 128, 256, group, device) for group in (32, 128))
    experts = [(gate, up, last[2]) for (gate, up, _), last in zip(firsts, lasts, strict=True)]
    for tokens in (2, 90):
        inputs = normal(tokens, 128, dtype=dtype, device=device), *random_routing(tokens, 3, 2, device)
        expected = expected_outputs(*inputs, dense_stack(experts))
        assert_each_token_close(moe.experts(*inputs, moe.pack(experts, 3)), expected, dtype)


@pytest.mark.parametrize("tokens", [1, 3, 16, 17, 400])
def test_any_indices(layer, dtype, tokens, kernels_only):
    x, indices, weights = layer.inputs(tokens, 4, dtype)
    layer.check(x, torch.full_like(indices[:, :1], 7), weights[:, :1])  # all on one expert
    layer.check(x, torch.full_like(indices, 3), weights)  # and that four times each
    layer.check(x, indices.repeat(1, 3), weights.repeat(1, 3))  # more choices than experts

    strays = torch.tensor([-1, 8, 9, 256, 2**16 + 1, INT32.min, INT32.max], dtype=torch.int32, device=x.device)
    places = torch.arange(indices.numel(), device=x.device).view_as(indices)
    for is_stray in (places % 3 == 0, places % 8 < 4, places >= 0):
        layer.check(x, strays[places % 7].where(is_stray, indices), weights.masked_fill(is_stray, math.nan))
    assert not layer.check(x, indices.long() + 2**32, weights).any()


def test_no_tokens_and_no_choices(layer, dtype):
    for stack in (layer.stack, [tensor.to(dtype) for tensor in layer.dense]):
        assert moe.experts(*layer.inputs(0, 2, dtype), stack).shape == (0, 256)
        assert moe.experts(*layer.inputs(3, 0, dtype), stack).tolist() == [[0] * 256] * 3
    x = normal(0, 8, dtype=dtype, device=layer.device)
    assert [result.shape for result in moe.route(x, x.new_ones(4, 8), 2)] == [(0, 2), (0, 2)]


@pytest.mark.parametrize("tokens", [2, 30, 500])
def test_the_same_bits_every_time_and_from_any_form_of_the_inputs(layer, dtype, tokens, kernels_only):
    x, indices, weights = layer.inputs(tokens, 4, dtype)
    weights = weights.to(dtype)
    expected = layer.check(x, indices, weights.float())
    for _ in range(10 if x.is_cuda else 1):
        assert torch.equal(moe.experts(x, indices, weights.float(), layer.stack), expected)
    unaligned = torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    for view in (unaligned, x.T.contiguous().T):
        assert torch.equal(moe.experts(view, indices.long().T.contiguous().T, weights, layer.stack), expected)


@pytest.mark.parametrize("tokens", [3, 200])
def test_a_nan_stays_with_its_token(layer, dtype, tokens, kernels_only):
    x, indices, weights = layer.inputs(tokens, 2, dtype)
    expected = expected_outputs(x, indices, weights, layer.dense)
    x[0, 5] = math.nan
    y = moe.experts(x, indices, weights, layer.stack)
    assert y[0].isnan().all()
    assert_each_token_close(y[1:], expected[1:], dtype)


@pytest.mark.parametrize("sizes", [(50, 21, PER_CHANNEL), (64, 48, 16)], ids=str)
def test_a_size_without_a_kernel_falls_back_with_one_warning(device, sizes, caplog):
    dispatch.warn_once.cache_clear()
    layer = Layer(3, *sizes, device)
    for tokens in (2, 20):
        layer.check(*layer.inputs(tokens, 2, torch.float16))
    assert len(caplog.messages) == (device == "cuda" or sizes[2] == 16)


@pytest.mark.parametrize("normalize", [False, True])
def test_routing(device, dtype, normalize, kernels_only):
    for hidden, count, top_k in [(32, 1, 1), (256, 8, 2), (96, 60, 4), (64, 8, 8), (2048, 128, 8), (160, 256, 8)]:
        for tokens in (1, 3, 17, 1000 if device == "cuda" else 35):
            check_route(tokens, hidden, count, top_k, normalize, dtype, device)


def test_routing_with_a_bias(device, dtype, kernels_only):
    """Small multiples of 1/4, so that every order of summing is exact."""
    router, bias = (normal(*shape, device=device, seed=1).round().to(dtype) / 4 for shape in ((32, 64), (32,)))
    for tokens in (3, 200):  # on a GPU, our own matmul and cuBLAS's
        x = normal(tokens, 64, device=device).round().to(dtype)
        indices, weights = moe.route(x, router, 4, bias=bias)
        best = (x.float() @ router.float().T + bias).sort(descending=True, stable=True)
        assert torch.equal(indices.long(), best.indices[:, :4])
        torch.testing.assert_close(weights, best.values[:, :4].softmax(1))
        torch.testing.assert_close(reference.route(x, router, 4, True, bias), (indices, weights))


def test_routing_rounds_its_logits_as_a_linear_layer_does(device, dtype, kernels_only):
    x, router = torch.ones(1, 32, dtype=dtype, device=device), torch.zeros(3, 32, dtype=dtype, device=device)
    router[1:, 0], router[2, 1] = 1, torch.finfo(dtype).eps / 4
    assert [result.tolist() for result in moe.route(x, router, 2)] == [[[1, 2]], [[0.5, 0.5]]]


def test_routing_a_nan_gives_real_experts_and_nan_weights(device, dtype, kernels_only):
    x = normal(3, 64, dtype=dtype, device=device)
    x[1, 3] = math.nan
    indices, weights = moe.route(x, normal(8, 64, dtype=dtype, device=device, seed=1), 2)
    assert set(indices.flatten().tolist()) <= set(range(8))
    assert weights.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("bits", [4, 16])
def test_a_graph_follows_the_routing(tokens, bits):
    layer, dtype = layer_of(8, 256, 384, 128, "cuda"), gpu_dtypes()[-1]
    stack = layer.stack if bits == 4 else [tensor.to(dtype) for tensor in layer.dense]
    if bits == 16 and not dense._has_grouped_matmul(*stack):
        pytest.skip("needs torch's grouped matmul")
    x, router = (normal(rows, 256, dtype=dtype, device="cuda", seed=rows) for rows in (tokens, 8))

    def run():
        return moe.experts(x, *moe.route(x, router, 2), stack)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run()
    for seed in range(3):
        x.copy_(normal(tokens, 256, device="cuda", seed=seed))
        graph.replay()
        assert torch.equal(y, run())


@pytest.mark.parametrize("tokens", [1, 70])
def test_16_bit_experts(layer, dtype, tokens, caplog):
    dispatch.warn_once.cache_clear()
    stack = [tensor.to(dtype) for tensor in layer.dense]
    x, indices, weights = layer.inputs(tokens, 4, dtype)
    for chosen in (indices, indices * 2 - 3, indices * 0 + 5, indices + 8):
        y = moe.experts(x, chosen, weights, stack)
        assert_each_token_close(y, expected_outputs(x, chosen, weights, stack), dtype)
        assert torch.equal(moe.experts(x, chosen, weights, stack), y)
    assert len(caplog.messages) == (x.is_cuda and not dense._has_grouped_matmul(*stack))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch's grouped matmul on the CPU")
def test_the_gpus_way_with_16_bit_experts_on_the_cpu():
    layer = Layer(6, 32, 64)
    x, indices, weights = layer.inputs(20, 3, torch.float32)
    for chosen in (indices, indices * 2 - 3, indices + 6):
        y = dense.grouped(x, chosen, weights, *layer.dense, "silu")
        assert_each_token_close(y, expected_outputs(x, chosen, weights, layer.dense), torch.float32)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gradients(layer, dtype, activation):
    x, indices, weights = layer.inputs(9, 3, dtype)
    indices[0], indices[1, 0] = 2, -1
    inputs, seed = (x.requires_grad_(), weights.to(dtype).requires_grad_()), normal(9, 256, device=x.device, seed=9)
    y = moe.experts(x, indices, inputs[1], layer.stack, activation)
    exact = expected_outputs(x, indices, inputs[1].float(), layer.dense, activation)
    found, expected = (torch.autograd.grad((outputs * seed).sum(), inputs) for outputs in (y, exact))
    for ours, theirs in zip(found, expected, strict=True):
        assert_each_token_close(ours.flatten()[None], theirs.float().flatten()[None], dtype)


@needs_compile  # with a gradient, opcheck imports the compiler
def test_the_ops_are_registered_correctly(layer):
    for module in ("qk_norm", "shared_expert"):
        importlib.import_module(f"awq.ops.{module}")
    x, indices, weights = layer.inputs(3, 2, torch.float16)
    leaves = x.clone().requires_grad_(), indices, weights.clone().requires_grad_()
    calls = {
        "route": (x, x.clone(), 2, True, x[0, :3].clone()),
        "quantized_experts": (*leaves, "silu", *layer.stack.gate_up.flatten(), *layer.stack.down.flatten(), None, None),
        "dense_experts": (x, indices, weights, *(tensor.half() for tensor in layer.dense), "silu"),
        "add_shared_expert": (x, x[:1].clone(), x.clone(), x.clone()),
        "norm_queries_and_keys": (x, x[0, :128].float(), x[1, :64].float(), 1e-5, 1.0),
    }
    for name, arguments in calls.items():
        assert set(torch.library.opcheck(getattr(torch.ops.awq, name).default, arguments).values()) == {"SUCCESS"}


@needs_compile
def test_it_compiles_into_one_graph(layer):
    x, router = (normal(rows, 256, dtype=torch.float16, device=layer.device, seed=rows) for rows in (3, 8))

    def run(x):
        return moe.experts(x, *moe.route(x, router, 2), layer.stack)

    assert torch.equal(torch.compile(run, backend="eager", fullgraph=True)(x), run(x))


@pytest.mark.parametrize("sizes", [(64, 96, 32), (50, 21, PER_CHANNEL), (64, 48, 16)], ids=str)
def test_unpacking_is_exact(device, sizes):
    experts = random_experts(3, *sizes, device)
    stack = moe.pack(iter(experts), 3)
    for index, expert in enumerate(experts):
        for found, expected in zip(moe.unpack(stack, index), expert, strict=True):
            assert_same_weight(found, expected)
            assert found.scales.dtype is torch.float16


def test_the_cpu_benchmark_runs(monkeypatch, capsys):
    script = Path(__file__).resolve().parents[2] / "scripts" / "bench_cpu_experts.py"
    if not script.is_file() or transformers.__version__.startswith("4."):
        pytest.skip("needs the checkout's scripts, and transformers 5")
    monkeypatch.setattr(sys, "argv", [script.name, "--shape", "4", "2", "128", "128", "--tokens", "3"])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.count(" ms") == 3


def test_bad_arguments_never_reach_a_kernel():
    experts, layer = random_experts(2, 64, 32), Layer(2, 64, 32)
    (gate, up, down), stack = experts[0], layer.stack
    x, indices, weights = inputs = layer.inputs(3, 2, torch.float32)
    reordered = QuantizedWeight(gate.q, gate.zeros, gate.scales, torch.arange(64, dtype=torch.int32).flip(0))

    def changed(name, **fields):
        return stack._replace(**{name: getattr(stack, name)._replace(**fields)})

    calls = {
        "was given 2": lambda: moe.pack(experts, 3),
        "was given more": lambda: moe.pack(experts, 1),
        "was given 0": lambda: moe.pack([], 0),
        "In expert 0": lambda: moe.pack([(gate, up, up)], 1),
        "In expert 1": lambda: moe.pack([experts[0], *random_experts(1, 64, 32, PER_CHANNEL)], 2),
        "activation order": lambda: moe.pack([(reordered, up, down)], 1),
        "take 64 inputs": lambda: moe.experts(x[:, :32], indices, weights, stack),
        "`x` must be floats": lambda: moe.experts(x[None], indices, weights, stack),
        "int32 or int64": lambda: moe.experts(x, weights, weights, stack),
        "`indices` must be torch": lambda: moe.experts(x, indices[:2], weights[:2], stack),
        "`weights` must be": lambda: moe.experts(x, indices, indices, stack),
        "'relu'": lambda: moe.experts(*inputs, stack, "relu"),
        "Move one": lambda: moe.experts(*inputs, changed("gate_up", words=stack.gate_up.words.to("meta"))),
        "sizes that they claim": lambda: moe.experts(*inputs, changed("down", shape=Shape(64, 64))),
        "Use `pack`": lambda: moe.experts(*inputs, changed("down", words=stack.down.words[:1])),
        "in groups of 0": lambda: moe.experts(*inputs, changed("down", spec=WeightSpec(0))),
        "pair of tensors": lambda: moe.experts(*inputs, layer.dense[0]),
        "`gate_up` must be": lambda: moe.experts(*inputs, (layer.dense[0][:1], layer.dense[1])),
        "`down` must be": lambda: moe.experts(*inputs, [tensor.half() for tensor in layer.dense]),
        "no gradient": lambda: moe.experts(x.clone().requires_grad_(), indices, weights, layer.dense),
        "`router` must be": lambda: moe.route(x, x.half(), 1),
        "`bias` must be": lambda: moe.route(x, x, 1, bias=x[0]),
        "3, not 4": lambda: moe.route(x, x, 4),
        "3, not 0": lambda: moe.route(x, x, 0),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
