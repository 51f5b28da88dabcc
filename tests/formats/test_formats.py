from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.foreign import format_and_spec, random_like
from support.transformed import fields

from awq.errors import InputError
from awq.formats import COMPRESSED, GEMM, GEMV, GEMV_FAST, TRANSFORMED
from awq.formats.plain import QuantizedWeight
from awq.formats.transformed import INPUT_BITS
from awq.quant.choices import BITS
from awq.quant.spec import Shape, WeightSpec


@settings(derandomize=True, deadline=None, database=None, max_examples=160)
@given(
    format=st.sampled_from([GEMM, GEMV, GEMV_FAST, COMPRESSED, *INPUT_BITS]),
    outputs=st.integers(1, 40),
    tiles=st.integers(1, 11),
    group_size=st.sampled_from([32, 64, -1]),
    scale_dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    ordered=st.booleans(),
    symmetric=st.booleans(),
    bits=st.sampled_from(BITS),
)
def test_a_weight_comes_back_from_tensors_that_fit_the_layout(
    format, outputs, tiles, group_size, scale_dtype, ordered, symmetric, bits
):
    is_awq, is_compressed = format in (GEMM, GEMV, GEMV_FAST), format == COMPRESSED
    choices = {"activation_order": ordered, "symmetric": symmetric, "bits": bits} if is_compressed else {}
    format, spec = format_and_spec(format, group_size, scale_dtype=scale_dtype, **choices)
    shape = Shape(outputs * (8 if is_awq else 1), 64 * tiles - (3 if group_size == -1 and is_compressed else 0))
    weight = random_like("", shape, spec)
    tensors = format.pack(weight)
    assert {name for name, part in format.layout(spec, shape).items() if part.required} == tensors.keys()
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    found = format.unpack(tensors, spec, shape)
    assert found.spec == weight.spec == replace(spec, group_size=spec.inputs_per_group(shape.inputs))
    torch.testing.assert_close(fields(found), fields(weight), rtol=0, atol=0)
    assert shape.inputs % 8 or format.shape_of(tensors) == shape


@pytest.mark.parametrize("format", [GEMM, GEMV, GEMV_FAST, TRANSFORMED])
def test_no_format_cuts_wider_codes_short(format):
    with pytest.raises(InputError, match="holds 4-bit weights, and this layer has 8 bits"):
        format.pack(replace(QuantizedWeight.random(8, 64, 32), bits=8))


@pytest.mark.parametrize(
    "spec",
    [WeightSpec(32), WeightSpec(-1, symmetric=True), WeightSpec(64, scale_dtype=torch.float32), WeightSpec(32, bits=3)],
)
def test_a_spec_knows_the_size_of_its_tensors(spec):
    tensors = COMPRESSED.pack(random_like("", (32, 192), spec))
    assert spec.nbytes(Shape(32, 192)) == sum(tensor.nbytes for name, tensor in tensors.items() if "shape" not in name)


def test_a_table_of_groups_gives_each_input_its_groups_scale():
    weight = QuantizedWeight.random(8, 96, 32)
    groups = (torch.randperm(96, generator=torch.Generator().manual_seed(0)) // 32).int()
    found = COMPRESSED.unpack(COMPRESSED.pack(weight) | {"weight_g_idx": groups}, weight.spec).dequantize()
    assert torch.equal(found, (weight.q.float() - weight.zeros[:, groups]) * weight.scales[:, groups])


@pytest.mark.parametrize("bits", BITS)
def test_packing_matches_the_compressed_tensors_library(bits):
    library = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    weight = QuantizedWeight.random(21, 75, 25, bits=bits)
    tensors = COMPRESSED.pack(weight)
    codes, zeros = ((each.int() - 2 ** (bits - 1)).char() for each in (weight.q, weight.zeros))
    assert torch.equal(tensors["weight_packed"], library.pack_to_int32(codes, bits))
    assert torch.equal(tensors["weight_zero_point"], library.pack_to_int32(zeros, bits, packed_dim=0))


@pytest.mark.parametrize("format", [GEMM, GEMV, GEMV_FAST])
def test_a_format_refuses_what_it_cant_hold(format):
    ordered = replace(QuantizedWeight.random(8, 64, 32), input_order=torch.arange(64).flip(0).int())
    with pytest.raises(InputError, match="activation order"):
        format.pack(ordered)
    with pytest.raises(InputError, match="needs a multiple of"):
        format.pack(QuantizedWeight.random(7, 60, 60))
