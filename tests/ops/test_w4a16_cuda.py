import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle

import pytest
import torch
from support.every_plan import check_plans, gpu, gpu_dtypes
from support.matmuls import assert_close, assert_same_weight, exact_case, is_rounded, normal

from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.modules.quant_linear import QuantLinear
from awq.ops import cuda_support
from awq.ops.w4a16 import PackedWeight, cuda, reference
from awq.quant.choices import BITS
from awq.quant.spec import Shape, WeightSpec

FAMILIES = (1, 16, 40, 700)  # token counts that reach each kind of kernel


def random_shapes(count):
    rng = random.Random(0)
    for _ in range(count):
        group = rng.choice([32, 64, 96, 128, 256, None])
        inputs = group * rng.randint(1, 12) if group else rng.randint(1, 700)
        yield rng.randint(1, 300), inputs, group or inputs


@pytest.fixture(params=cuda_support.DTYPES, ids=["fp16", "bf16"])
def dtype(request):
    if request.param not in gpu_dtypes():
        pytest.skip("Turing has no bf16")
    return request.param


@pytest.mark.parametrize("scale_dtype", cuda_support.DTYPES)
def test_the_layout_loses_nothing(scale_dtype, monkeypatch):
    monkeypatch.setattr(cuda, "SLAB_CODES", 2**15)
    for shape, bits in zip(random_shapes(48), cycle(BITS)):
        weight = QuantizedWeight.random(*shape, bits=bits)
        scales = weight.scales.to(scale_dtype)
        scales[0, 0], scales[-1, -1] = -6e-8, 65000
        weight = replace(weight, scales=scales)
        packed = cuda.pack(weight)
        assert packed.numel() == cuda.packed_size(weight.spec, weight.shape)
        assert_same_weight(cuda.unpack(PackedWeight(packed, weight.spec, weight.shape)), weight)


@pytest.mark.parametrize("bits", BITS)
def test_a_weight_takes_a_quarter_of_a_bit_more_than_its_codes(bits):
    assert cuda.packed_size(WeightSpec(128, bits), Shape(4096, 14336)) * 32 == 4096 * 14336 * (bits + 0.25)


@pytest.mark.gpu
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("bits", [bits for bits in BITS if bits != 4])
def test_every_plan_at_other_widths(bits, group_size, dtype):
    for tokens in (1, 16, 130):
        assert len(check_plans(tokens, 328, 1024 + group_size, group_size, dtype, bits=bits)) > 2
    check_plans(3, 40008, 384, group_size, dtype, lambda name: name == "fastest" or "staged" in name, bits)


@pytest.mark.gpu
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("tokens", [1, 7, 9, 16, 33, 130, 257])
def test_every_plan(tokens, group_size, dtype):
    ran = check_plans(tokens, 328, 2048 + group_size, group_size, dtype)
    families = {"mma"}
    if cuda_support.device_code(gpu()) == "90a":
        families = {"wgmma", "decode"} if tokens <= 16 else {"wgmma"}
    assert {name.split()[0] for name in ran} == families | {"fastest"}
    assert {name.split()[0] for name in ran if "sharers" in name and " 0 sharers" not in name} == families - {"decode"}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 40008, 704, 64), (16, 19000, 4224, 128), (2500, 4104, 416, 32)])
def test_every_plan_with_more_cta_tiles_than_blocks(shape, dtype):
    ran = check_plans(*shape, dtype)
    assert any("staged" in name for name in ran) == (cuda_support.device_code(gpu()) == "90a")


@pytest.mark.gpu
def test_every_plan_on_any_shape(dtype):
    rng = random.Random(1)
    for shape in [(1, 1, 1), (8, 32, 32), *random_shapes(25)]:
        assert check_plans(rng.choice([rng.randint(1, 16), rng.randint(17, 400)]), *shape, dtype, bits=rng.choice(BITS))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6144, 4096, 128), (4096, 14336, 64), (896, 4864, 32), (1536, 576, 576)])
def test_model_shapes_are_right_and_repeat(shape, dtype):
    weight = QuantizedWeight.random(*shape, gpu())
    layer = QuantLinear(weight)
    for tokens in (1, 8, 16, 17, 48, 64, 100, 256, 600, 2048):
        x = normal(tokens, shape[1], dtype=dtype, device=gpu())
        first, *again = [layer(x) for _ in range(6)]
        assert_close(first, x, weight)
        assert all(torch.equal(first, other) for other in again)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(70_001, 32_768, 128), (70_001, 64, 32_768)])
def test_more_than_two_to_the_31_elements(tokens, outputs, inputs):
    if torch.cuda.mem_get_info()[0] < 7e9:
        pytest.skip("needs 7 GB of GPU memory")
    period = 73
    pattern, weight, bias = exact_case(period, outputs, inputs, 128, torch.float16, gpu())
    layer = QuantLinear(weight, bias)
    y = layer(pattern.repeat(tokens // period + 1, 1)[:tokens])
    assert max(y.numel(), tokens * inputs) > 2**31
    expected = reference.linear(pattern, weight, bias)
    assert all(is_rounded(rows, expected[: len(rows)]) for rows in y.split(period))
    del y
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_weight_of_more_than_two_to_the_32_bytes():
    if torch.cuda.mem_get_info()[0] < 7e9:
        pytest.skip("needs 7 GB of GPU memory")
    rows, inputs, repeats = 96, 16_384, 5200
    for tokens in (1, 40):
        x, weight, _ = exact_case(tokens, rows, inputs, 128, torch.float16, gpu())
        packed = cuda.pack(weight).repeat(repeats)  # whole panels follow one another
        torch.cuda.synchronize()
        assert packed.nbytes > 2**32
        y = cuda.kernel(gpu(), torch.float16, weight.spec, Shape(rows * repeats, inputs))(x, packed, None)
        assert is_rounded(y, reference.linear(x, weight).repeat(1, repeats))
        del packed
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_size_past_the_limit_is_refused():
    weight = QuantizedWeight.random(8, 2**22 + 128, 128, gpu())
    with pytest.raises(InputError, match="4194304 inputs"):
        QuantLinear(weight)(torch.zeros(1, weight.in_features, dtype=torch.float16, device=gpu()))


def make_chain(dtype):
    """Layers that feed one another, so that one which starts early and doesn't wait reads stale values."""
    shapes = [(4096, 1024), (512, 4096), (3072, 512), (1024, 3072)] * 2
    layers = []
    for seed, (outputs, inputs) in enumerate(shapes):
        weight = QuantizedWeight.random(outputs, inputs, 128, gpu(), seed)
        layers.append(QuantLinear(QuantizedWeight(weight.q, weight.zeros, weight.scales * (45 / inputs**0.5))))
    return torch.nn.Sequential(*layers).to(dtype)


def one_at_a_time(chain, x):
    for layer in chain:
        x = layer(x)
        torch.cuda.synchronize()
    assert 1e-3 < x.float().std() < 1e3
    return x


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", FAMILIES)
def test_overlapping_launches_in_a_cuda_graph(tokens, dtype):
    chain, x = make_chain(dtype), torch.zeros(tokens, 1024, dtype=dtype, device=gpu())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(x)
    for seed in range(10):
        x.copy_(normal(*x.shape, device=gpu(), seed=seed))
        graph.replay()
        assert torch.equal(y, one_at_a_time(chain, x))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", FAMILIES)
def test_it_runs_on_the_current_stream(tokens):
    x, weight, _ = exact_case(tokens, 256, 512, 128, torch.float16, gpu())
    layer, late = QuantLinear(weight), torch.zeros_like(x)
    layer(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # cycles; on any other stream the matmul would come first, and see zeros
        y = layer(late.copy_(x))
    torch.cuda.synchronize()
    assert is_rounded(y, reference.linear(x, weight))


@pytest.mark.gpu
def test_several_threads_and_streams_at_once():
    chain = make_chain(torch.float16)
    inputs = [normal(tokens, 1024, dtype=torch.float16, device=gpu()) for tokens in FAMILIES * 2]
    expected = [one_at_a_time(chain, x) for x in inputs]

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [chain(x) for _ in range(30)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(len(inputs)) as pool:
        for results, wanted in zip(pool.map(work, inputs), expected, strict=True):
            assert all(torch.equal(y, wanted) for y in results)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_it_runs_on_the_tensors_device():
    x, weight, bias = exact_case(3, 256, 512, 128, torch.float16, "cuda:1")
    assert is_rounded(QuantLinear(weight, bias)(x), reference.linear(x, weight, bias))
    assert torch.cuda.current_device() == 0
