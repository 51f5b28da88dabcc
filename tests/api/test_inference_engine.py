import gc

import pytest
import torch
from torch import nn

import awq_inference_engine as extension
from awq.compat import repacking
from awq.errors import InputError
from awq.formats import GEMM, GEMV
from awq.formats.plain import QuantizedWeight
from awq.modules.linear import WQLinear_GEMM, WQLinear_GEMV
from awq.ops import dispatch, w4a16
from awq.quant.spec import WeightSpec

CALLS = {
    "gemm": (GEMM, lambda x, t: extension.gemm_forward_cuda(x, t["qweight"], t["scales"], t["qzeros"], 8)),
    "gemv": (GEMV, lambda x, t: extension.gemv_forward_cuda(x, t["qweight"], t["scales"], t["qzeros"], 64)),
    "gemmv2": (GEMV, lambda x, t: extension.gemmv2_forward_cuda(x, t["qweight"], t["scales"], t["qzeros"], 64, 8)),
}


def random(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, torch.float16)


def assert_close(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), rtol=5e-3, atol=5e-3)


@pytest.fixture(autouse=True)
def no_slow_path():
    before = dispatch.slow_calls()
    yield
    assert dispatch.slow_calls() == before


@pytest.fixture
def packs(monkeypatch):
    calls, pack = [], w4a16.pack
    monkeypatch.setattr(w4a16, "pack", lambda weight: calls.append(1) or pack(weight))
    return calls


@pytest.mark.parametrize("name", CALLS)
def test_a_matmul_repacks_once_and_lets_go_with_the_weight(device, name, packs):
    format, call = CALLS[name]
    gc.collect()
    held = len(repacking._repacked)
    weight = QuantizedWeight.random(72, 192, 64, device)
    tensors = format.pack(weight)
    for tokens in (1, 33):
        x = random(tokens, 192, device=device)
        found = call(x, {key: tensor.detach() for key, tensor in tensors.items()})
        assert found.dtype == torch.float16
        assert_close(found, x.float() @ weight.dequantize().T)
    assert (len(packs), len(repacking._repacked)) == (1, held + 1)
    del tensors
    assert len(repacking._repacked) == held


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales"])
@pytest.mark.parametrize("how", ["in place", "through data", "in inference mode", "replaced"])
def test_a_changed_weight_is_noticed(device, part, how):
    with torch.inference_mode(how == "in inference mode"):
        tensors, x = GEMM.pack(QuantizedWeight.random(64, 128, 64, device)), random(3, 128, device=device)
        other = GEMM.pack(QuantizedWeight.random(64, 128, 64, device, seed=1))[part]
        CALLS["gemm"][1](x, tensors)
        if how == "replaced":
            tensors[part] = other
        else:
            (tensors[part].data if how == "through data" else tensors[part]).copy_(other)
        assert_close(CALLS["gemm"][1](x, tensors), x.float() @ GEMM.unpack(tensors, WeightSpec(64)).dequantize().T)


@pytest.mark.gpu
def test_a_matmul_can_be_recorded_in_a_cuda_graph():
    weight, x = QuantizedWeight.random(64, 128, 64, "cuda"), random(3, 128, device="cuda")
    tensors, graph = GEMM.pack(weight), torch.cuda.CUDAGraph()
    CALLS["gemm"][1](x, tensors)
    with torch.cuda.graph(graph):
        found = CALLS["gemm"][1](x, tensors)
    x.neg_()
    graph.replay()
    assert_close(found, x.float() @ weight.dequantize().T)


@pytest.mark.parametrize("name", ["gemm", "gemv"])
@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales"])
@pytest.mark.parametrize(
    "damage", [lambda t: t[1:], lambda t: t[:, 1:], lambda t: t[0], lambda t: t[:0], torch.Tensor.long]
)
def test_a_misshapen_weight_is_refused(name, part, damage):
    format, call = CALLS[name]
    tensors = format.pack(QuantizedWeight.random(64, 128, 64))
    with pytest.raises(InputError):
        call(random(1, 128), tensors | {part: damage(tensors[part])})


def test_layernorm_is_an_rms_norm(device):
    x, gamma = random(2, 5, 64, device=device), nn.Parameter(random(64, device=device))
    out = torch.empty_like(x)
    extension.layernorm_forward_cuda(x, gamma, out, 0.1)
    assert_close(out, nn.functional.rms_norm(x.float(), [64], gamma.detach().float(), 0.1))
    with pytest.raises(InputError, match="must both be"):
        extension.layernorm_forward_cuda(x, gamma, out[0], 0.1)


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("turning", [64, 32])
def test_rotary_turns_views_in_place(device, is_neox, turning):
    positions, angles = torch.tensor([[0, 7, 3], [9, 1, 2]], device=device), random(10, turning // 2, device=device)
    heads, cache = random(2, 3, 8, 64, device=device), torch.cat([angles.cos(), angles.sin()], dim=1)
    expected, turn = heads.float(), torch.polar(torch.ones_like(angles.float()), angles.float())[positions, None]
    pair = (
        (slice(turning // 2), slice(turning // 2, turning)) if is_neox else (slice(0, turning, 2), slice(1, turning, 2))
    )
    real, imaginary = (expected[:, :, :6, each] for each in pair)
    turned = torch.complex(real, imaginary) * turn
    real[:], imaginary[:] = turned.real, turned.imag

    arguments = (heads[:, :, :4], heads[:, :, 4:6].flatten(2), 64, cache)
    if is_neox:
        extension.rotary_embedding_neox(positions, *arguments)
    else:
        extension.rotary_embedding(positions, *arguments, False)
    assert_close(heads, expected)
    with pytest.raises(InputError, match="outside the 10 rows"):
        extension.rotary_embedding_neox(positions + 1, *arguments)


@pytest.mark.parametrize(("kind", "format"), [(WQLinear_GEMM, GEMM), (WQLinear_GEMV, GEMV)])
def test_autoawqs_layers_pack_load_and_pass_gradients(device, kind, format):
    weight, linear = QuantizedWeight.random(64, 128, 32, device), nn.Linear(128, 64, device=device)
    linear.weight.data = weight.dequantize()
    grids = [grid.T if kind is WQLinear_GEMM else grid for grid in (weight.scales, weight.zeros)]
    state = kind.from_linear(linear, 4, 32, False, *grids).state_dict()
    torch.testing.assert_close(state, format.pack(weight) | {"bias": linear.bias.half()}, rtol=0, atol=0)

    layer, x = kind(4, 32, 128, 64, True, device), random(2, 3, 128, device=device)
    assert not layer(x).any()
    layer.load_state_dict(state)
    with torch.inference_mode():
        assert_close(layer(x), linear(x.float()))
    layer(x.requires_grad_()).sum().backward()
    assert_close(x.grad, linear.weight.sum(0).expand_as(x))
    with pytest.raises(InputError, match="needs `scales` and `zeros`"):
        kind.from_linear(linear, 4, 32)
    with pytest.raises(InputError, match="only 4 bits"):
        kind(3, 32, 128, 64, True, device)
