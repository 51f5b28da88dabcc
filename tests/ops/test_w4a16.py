"""The op, on every device."""

import logging
import random
from dataclasses import replace

import pytest
import torch
from support.every_plan import gpu_dtypes
from support.matmuls import assert_close, assert_same_weight, normal
from support.torch_limits import needs_compile

from awq import _native
from awq.errors import InputError, KernelError
from awq.formats.plain import QuantizedWeight
from awq.ops import cuda_support, dispatch, w4a16
from awq.quant.choices import BITS
from awq.quant.spec import Shape, WeightSpec


@pytest.fixture(autouse=True)
def first_call():
    """Kernels and warnings are remembered, and each test should meet them anew."""
    w4a16._select.cache_clear()
    cuda_support.extension.cache_clear()
    cuda_support.launcher.cache_clear()
    dispatch.warn_once.cache_clear()
    yield
    w4a16._select.cache_clear()


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request, device):
    if device == "cuda" and request.param not in gpu_dtypes():
        pytest.skip("Turing has no bf16")
    return request.param


def linear(x, weight, bias=None):
    return w4a16.linear(x, w4a16.pack(weight), bias)


def test_any_shape_matches_the_reference(device, dtype, caplog):
    rng = random.Random(0)
    for seed in range(40):
        group = rng.choice([32, 64, 96, 128, 256, None])
        inputs = group * rng.randint(1, 9) if group else rng.randint(8, 600)
        weight = QuantizedWeight.random(8 * rng.randint(2, 40), inputs, group or inputs, device, seed, rng.choice(BITS))
        leading = rng.choice([(), (1,), (rng.randint(2, 16),), (rng.randint(17, 90),), (2, 3, 5)])
        x = normal(*leading, inputs, dtype=dtype, device=device, seed=seed)
        bias = rng.choice([None, normal(weight.out_features, dtype=dtype, device=device)])
        assert_close(linear(x, weight, bias), x, weight, bias)
    assert not caplog.records, "nothing took a slow path"


@pytest.mark.parametrize("group_size", [8, 16, 48])
def test_odd_groups_are_padded_with_one_warning(device, group_size, caplog):
    weight = QuantizedWeight.random(24, 96, group_size, device)
    for tokens in (2, 30):
        x = normal(tokens, 96, dtype=torch.float16, device=device)
        assert_close(linear(x, weight), x, weight)
    assert_same_weight(w4a16.unpack(w4a16.pack(weight)), weight)
    assert [f"Groups of {group_size}" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_packed_weight_keeps_its_spec_and_shape(device, scale_dtype):
    weight = QuantizedWeight.random(24, 96, 48, device)
    weight = replace(
        weight, zeros=torch.full_like(weight.zeros, 8), scales=weight.scales.to(scale_dtype), symmetric=True
    )
    packed = w4a16.pack(weight)
    assert (packed.spec, packed.shape) == (weight.spec, (24, 96))
    assert w4a16.unpack(packed).spec == weight.spec
    assert_same_weight(w4a16.unpack(packed), weight)


@pytest.mark.parametrize("stacked", [False, True])
def test_repacking_gives_what_packing_there_would(device, stacked):
    weights = [QuantizedWeight.random(24, 96, 48, seed=seed) for seed in range(2)]

    def packed_on(device):
        first, second = (w4a16.pack(weight.to(device)) for weight in weights)
        return first._replace(words=torch.stack([first.words, second.words])) if stacked else first

    for source, target in [("cpu", device), (device, "cpu")]:
        found, expected = w4a16.repack(packed_on(source), torch.device(source), torch.device(target)), packed_on(target)
        assert torch.equal(found.words, expected.words) and found[1:] == expected[1:]


@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64)])
@pytest.mark.parametrize(("outputs", "group_size"), [(16, 32), (12, 16)], ids=["whole", "padded"])
def test_no_tokens(device, shape, outputs, group_size):
    weight = QuantizedWeight.random(outputs, 64, group_size, device)
    for dtype in (torch.float16, torch.float64):  # the second has no kernel
        assert linear(torch.empty(shape, dtype=dtype, device=device), weight).shape == (*shape[:-1], outputs)


@pytest.mark.parametrize("tokens", [3, 40])
def test_strided_and_misaligned_inputs(device, dtype, tokens):
    weight = QuantizedWeight.random(48, 128, 64, device)
    store = normal(tokens * 256 + 1, dtype=dtype, device=device)
    wide = store[1:].view(tokens, 256)
    views = [
        store[1 : tokens * 128 + 1].view(tokens, 128),
        wide[:, ::2],
        wide[:, 3:131],
        store[:128].expand(tokens, -1),
    ]
    views.append(store[: tokens * 128].view(128, tokens).T)
    for x in views:
        for bias in (store[1:49], store[:96:2]):
            assert_close(linear(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize("tokens", [1, 12, 40, 300])
def test_large_bf16_activations_do_not_overflow(device, dtype, tokens):
    weight = QuantizedWeight.random(64, 512, 128, device)
    x = (normal(tokens, 512, device=device) * (1e30 if dtype == torch.bfloat16 else 1e4)).to(dtype)
    assert_close(linear(x, weight), x, weight)


@pytest.mark.parametrize("tokens", [2, 12, 40])
def test_a_nan_stays_in_its_token(device, dtype, tokens):
    weight = QuantizedWeight.random(40, 96, 32, device)
    x = normal(tokens, 96, dtype=dtype, device=device)
    x[1, 0] = torch.nan
    y = linear(x, weight)
    assert y[1].isnan().all()
    assert_close(y[::2], x[::2], weight)


def test_a_dtype_without_a_kernel_falls_back_with_one_warning(device, caplog):
    weight = QuantizedWeight.random(16, 64, 32, device)
    x = normal(3, 64, dtype=torch.float64 if device == "cpu" else torch.float32, device=device)
    for _ in range(2):
        assert torch.allclose(linear(x, weight), x @ weight.dequantize(x.dtype).T, atol=1e-5)
    assert [(record.levelno, str(x.dtype) in record.message) for record in caplog.records] == [(logging.WARNING, True)]


@pytest.mark.gpu
def test_a_cpu_wheel_on_a_gpu_falls_back_with_one_warning(monkeypatch, caplog):
    def missing(backend):
        raise KernelError("no CUDA kernels")

    monkeypatch.setattr(_native, "load", missing)
    for outputs in (16, 24):
        weight, x = QuantizedWeight.random(outputs, 64, 32, "cuda"), normal(3, 64, dtype=torch.float16, device="cuda")
        assert_close(linear(x, weight), x, weight)
    assert ["no CUDA kernels" in message for message in caplog.messages] == [True]


def test_bad_arguments_never_reach_a_kernel(device):
    x, weight = normal(2, 128, dtype=torch.float16, device=device), QuantizedWeight.random(32, 128, 64, device)
    packed = w4a16.pack(weight)
    words, changed = packed.words, packed._replace
    cases = [
        ("takes 128 inputs", (x[:, :64], packed)),
        ("takes 128 inputs", (x[0, 0], packed)),
        ("floating-point", (x.int(), packed)),
        ("wasn't packed", (x, changed(shape=Shape(4096, 128)))),
        ("wasn't packed", (x, changed(words=words[:-1]))),
        ("wasn't packed", (x, changed(words=words.float()))),
        ("wasn't packed", (x, changed(words=words.repeat(2)[::2]))),
        ("wasn't packed", (x, changed(words=words.repeat(2)[1 : len(words) + 1]))),
        ("in groups of 48", (x, changed(spec=WeightSpec(48)))),
        ("in groups of 0", (x, changed(spec=WeightSpec(0)))),
        ("bias must be", (x, packed, x[0])),
    ]
    if device == "cuda":
        cases += [
            ("Move one", (x, changed(words=words.cpu()))),
            ("bias", (x, packed, torch.ones(32))),
        ]
    for message, bad in cases:
        with pytest.raises(InputError, match=message):
            w4a16.linear(*bad)
    with pytest.raises(InputError, match="fp16 or bf16 scales"):
        w4a16.pack(QuantizedWeight(weight.q, weight.zeros, weight.scales.float() / 3))


def test_gradients_match_a_dense_layer(device):
    weight = QuantizedWeight.random(32, 128, 64, device)
    x = normal(2, 3, 128, dtype=torch.float16, device=device).requires_grad_()
    bias = normal(32, dtype=torch.float16, device=device).requires_grad_()
    upstream = normal(2, 3, 32, dtype=torch.float16, device=device, seed=1)
    linear(x, weight, bias).backward(upstream)
    assert torch.allclose(x.grad.float(), upstream.float() @ weight.dequantize(), atol=1e-3)
    assert torch.allclose(bias.grad.float(), upstream.float().sum((0, 1)), atol=1e-2)


@needs_compile  # with a gradient, opcheck imports the compiler
def test_the_op_is_registered_correctly(device):
    weight = QuantizedWeight.random(32, 128, 64, device)
    x, bias = normal(5, 128, dtype=torch.float16, device=device), normal(32, dtype=torch.float16, device=device)
    arguments = x.requires_grad_(), bias, *w4a16.pack(weight).flatten()
    results = torch.library.opcheck(torch.ops.awq.w4a16_linear.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@needs_compile
def test_torch_compile_keeps_it_in_one_graph(device):
    weight = QuantizedWeight.random(32, 128, 64, device)
    packed = w4a16.pack(weight)

    def block(x):
        return w4a16.linear(x * 2, packed) * 0.5

    # On a CPU, inductor would spend most of a minute in the C++ compiler.
    compiled = torch.compile(
        block, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for tokens in (3, 50):
        x = normal(tokens, 128, dtype=torch.float16, device=device)
        assert_close(compiled(x), x, weight)
