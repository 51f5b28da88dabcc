from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.foreign import random_like
from support.transformed import fields

from awq.config import COMPRESSED, GEMM, GEMV, GEMV_FAST, INPUT_BITS, QuantConfig
from awq.errors import InputError
from awq.formats import FORMATS, compressed, misfit
from awq.formats.plain import QuantizedWeight


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(
    format=st.sampled_from(list(FORMATS)),
    outputs=st.integers(1, 40),
    tiles=st.integers(1, 11),
    group_size=st.sampled_from([32, 64, -1]),
    scale_dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    ordered=st.booleans(),
)
def test_a_weight_comes_back_from_tensors_that_fit_the_layout(format, outputs, tiles, group_size, scale_dtype, ordered):
    is_awq = format in (GEMM, GEMV, GEMV_FAST)
    is_compressed = not is_awq and format not in INPUT_BITS
    config = QuantConfig(-1 if format in INPUT_BITS else group_size, (), format, ordered and is_compressed)
    inputs = 64 * tiles - (3 if group_size == -1 and is_compressed else 0)
    weight = random_like("", (outputs * (8 if is_awq else 1), inputs), config, scale_dtype)
    layout, pack, unpack, _ = FORMATS[format]
    tensors, parts = pack(weight), layout(weight.out_features, inputs, weight.group_size)
    assert {name for name, part in parts.items() if part.required or config.activation_order} == tensors.keys()
    assert not any(misfit(parts[name], tensor.shape, tensor.dtype) for name, tensor in tensors.items())
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    torch.testing.assert_close(fields(unpack(tensors, weight.group_size)), fields(weight), rtol=0, atol=0)


def test_a_table_of_groups_gives_each_input_its_groups_scale():
    weight = QuantizedWeight.random(8, 96, 32)
    groups = (torch.randperm(96, generator=torch.Generator().manual_seed(0)) // 32).int()
    found = compressed.unpack(compressed.pack(weight) | {"weight_g_idx": groups}, 32).dequantize()
    assert torch.equal(found, (weight.q.float() - weight.zeros[:, groups]) * weight.scales[:, groups])


def test_packing_matches_the_compressed_tensors_library():
    library = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    weight = QuantizedWeight.random(21, 75, 25)
    tensors = FORMATS[COMPRESSED].pack(weight)
    assert torch.equal(tensors["weight_packed"], library.pack_to_int32(weight.q.char() - 8, 4))
    assert torch.equal(tensors["weight_zero_point"], library.pack_to_int32(weight.zeros.char() - 8, 4, packed_dim=0))


@pytest.mark.parametrize("format", [GEMM, GEMV, GEMV_FAST])
def test_a_format_refuses_what_it_cant_hold(format):
    ordered = replace(QuantizedWeight.random(8, 64, 32), input_order=torch.arange(64).flip(0).int())
    with pytest.raises(InputError, match="activation order"):
        FORMATS[format].pack(ordered)
    with pytest.raises(InputError, match="needs a multiple of"):
        FORMATS[format].pack(QuantizedWeight.random(7, 60, 60))
