"""GPTQ's and AutoRound's tensors and settings. The packers here work on Python's integers, apart from awq's."""

import contextlib
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.foreign import random_like
from support.transformed import fields

from awq.errors import InputError
from awq.formats.config import QuantConfig
from awq.formats.gptq import GptqFormat
from awq.formats.gptq_layers import STORED_BITS
from awq.formats.gptq_words import Offset, Packing
from awq.quant.choices import BITS
from awq.quant.spec import Recipe, Shape, WeightSpec

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}


def stream(codes, bits):
    return sum(code << bits * place for place, code in enumerate(codes))


def words(number, count):
    return torch.tensor([number >> 32 * place & 0xFFFFFFFF for place in range(count)]).int()


def packed(rows, bits):
    return torch.stack([words(stream(row, bits), -(-len(row) * bits // 32)) for row in rows.tolist()])


def read(stated, tensors, shape, layer="layer"):
    config = QuantConfig.from_checkpoint(stated)
    spec = config.stored_spec(layer, shape, {name: tensor.shape for name, tensor in tensors.items()})
    return config.format.unpack(tensors, spec, shape)


def layer(bits=4, inputs=64, size=32, outputs=32, ordered=False, offset=0):
    """A layer's tensors, and the weight that they stand for."""
    generator, groups = torch.Generator().manual_seed(bits + inputs), -(-inputs // size)
    q, zeros = (torch.randint(2**bits, (outputs, count), generator=generator) for count in (inputs, groups))
    scales = torch.randn(outputs, groups, generator=generator).half()
    index = (torch.randperm(inputs, generator=generator) if ordered else torch.arange(inputs)) // size
    tensors = {
        "qweight": packed(q, bits).T,
        "qzeros": packed((zeros.T - int(offset)) % 2**bits, bits),
        "scales": scales.T,
    }
    return tensors | {"g_idx": index.int()}, (q - zeros[:, index]) * scales[:, index].float()


@quick
@given(
    bits=st.sampled_from(STORED_BITS),
    inputs=st.sampled_from([32, 72, 96, 160]),
    outputs=st.sampled_from([5, 32]),
    size=st.sampled_from([16, 64, 128, -1]),
    ordered=st.booleans(),
    label=st.sampled_from([None, "gptq", "gptq_v2"]),
)
def test_each_input_gets_its_groups_scale_and_zero(bits, inputs, outputs, size, ordered, label):
    tensors, expected = layer(bits, inputs, inputs if size == -1 else size, outputs, ordered, label != "gptq_v2")
    stated = GPTQ | {"bits": bits, "group_size": size, "desc_act": True, "format": label}
    weight = read(stated, tensors, Shape(outputs, inputs))
    assert torch.equal(weight.dequantize(), expected)
    assert (weight.input_order is not None) == (ordered and 0 < size < inputs)
    assert weight.bits in BITS


@quick
@given(
    offset=st.sampled_from(Offset),
    planar=st.booleans(),
    bits=st.sampled_from(BITS),
    size=st.sampled_from([32, 64]),
    ordered=st.booleans(),
    symmetric=st.booleans(),
)
def test_a_weight_comes_back_from_every_variant(offset, planar, bits, size, ordered, symmetric):
    format = GptqFormat(Packing(Offset.NONE if planar else offset, planar), stored=GPTQ)
    spec, shape = WeightSpec(size, bits, symmetric, activation_order=ordered), Shape(64, 192)
    weight = random_like("", shape, spec)
    tensors = format.pack(weight)
    assert tensors.keys() == format.layout(spec, shape).keys() and format.shape_of(tensors) == shape
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    found = format.unpack(tensors, spec, shape)
    assert found.spec == spec
    torch.testing.assert_close(fields(found), fields(weight), rtol=0, atol=0)


@pytest.mark.parametrize(("bits", "widths"), [(3, (2, 1)), (5, (4, 1)), (6, (4, 2)), (7, (4, 2, 1))])
def test_planes_hold_the_low_bits_of_a_run_first(bits, widths):
    codes = torch.randint(2**bits, (3, 64), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    planes = [(sum(widths[:place]), width) for place, width in enumerate(widths)]
    parts = [packed((run >> shift) % 2**width, width) for run in codes.split(32, 1) for shift, width in planes]
    packing = Packing(is_planar=True)
    assert torch.equal(packing.pack(codes, bits), torch.cat(parts, 1))
    assert torch.equal(packing.unpack(torch.cat(parts, 1), 64, bits), codes)


@pytest.mark.parametrize(
    ("tool", "bits", "taken"),
    [
        ("gptqmodel:7.7.0", 2, [0x55555555]),
        ("gptqmodel:1.4.0", 4, [0x11111111]),
        ("gptqmodel:7.7.0", 8, [0x01010101]),
        ("gptqmodel:5.6.0", 3, [0x24924924, 0x92492492, 0x49249249]),
    ],
)
def test_gptqmodel_takes_the_offset_from_whole_words(tool, bits, taken):
    tensors, expected = layer(bits, 512, 16)
    tensors["qzeros"] = (tensors["qzeros"] - torch.tensor(taken * (bits // len(taken)))).int()
    stated = GPTQ | {"bits": bits, "group_size": 16}
    assert torch.equal(read(stated | {"meta": {"quantizer": [tool]}}, tensors, Shape(32, 512)).dequantize(), expected)
    assert not torch.equal(read(stated, tensors, Shape(32, 512)).dequantize(), expected)


def test_a_new_checkpoint_never_depends_on_how_a_tool_reads_a_zero_point_of_0():
    weight = random_like("", (32, 64), WeightSpec(32))
    assert not weight.zeros.all()
    with pytest.raises(InputError, match="zero point of 0"):
        GptqFormat.holding([WeightSpec(32, symmetric=True)]).pack(weight)
    assert torch.equal(GptqFormat.holding([weight.spec]).pack(weight)["qzeros"], packed(weight.zeros.T, 4))
    with pytest.raises(InputError, match="multiple of 32 outputs"):
        GptqFormat().pack(random_like("", (40, 64), WeightSpec(32, 3)))


@pytest.mark.parametrize(("label", "stored"), [("gptq", 8), ("gptq_v2", 7)])
def test_a_symmetric_layer_shows_a_wrong_label(label, stored):
    tensors, expected = layer(offset=label == "gptq")
    stated = GPTQ | {"sym": True, "format": label}
    weight = read(stated, tensors, Shape(32, 64))
    assert torch.equal(weight.dequantize(), expected) and not weight.symmetric
    with pytest.raises(InputError, match="Correct its checkpoint_format"):
        read(stated, tensors | {"qzeros": packed(torch.full((2, 32), stored), 4)}, Shape(32, 64))


def test_the_table_of_groups_is_checked_and_needed_only_for_activation_order():
    tensors, expected = layer(offset=1)
    for value in (-1, 1, 2):
        with pytest.raises(InputError, match="g_idx doesn't put 32 inputs in each of 2 groups"):
            read(GPTQ, tensors | {"g_idx": torch.tensor([value, *tensors["g_idx"][1:]]).int()}, Shape(32, 64))
    del tensors["g_idx"]
    static = GPTQ | {"desc_act": True, "static_groups": True}
    assert torch.equal(read(static, tensors, Shape(32, 64)).dequantize(), expected)
    with pytest.raises(InputError, match="not those of a gptq layer"):
        read(GPTQ | {"desc_act": True}, tensors, Shape(32, 64))


@pytest.mark.parametrize(("start", "key"), [(GPTQ, "dynamic"), (AUTO_ROUND, "extra_config")])
def test_shapes_choose_among_the_rules_and_no_pattern_is_matched(start, key):
    tensors, expected = layer(8, 128, 64, offset=1)
    rules = {"(a+)+$": {"bits": 2}, "(": {"bits": 8, "group_size": 64}}
    assert torch.equal(read(start | {key: rules}, tensors, Shape(32, 128), "a" * 99 + "!").dequantize(), expected)
    with pytest.raises(InputError, match="several widths or group sizes"):
        read(start | {key: rules | {"b": {"bits": 8, "group_size": 96}}}, tensors, Shape(32, 128))


@pytest.mark.parametrize(
    ("stated", "offset"),
    [
        ({}, 1),
        ({"packing_format": "auto_round:auto_gptq", "backend": "torch"}, 1),
        ({"packing_format": "auto_round"}, 0),
        ({"packing_format": "auto_round:gptqmodel"}, 0),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:gptq"}, 1),
    ],
)
def test_auto_rounds_label_says_whether_there_is_an_offset(stated, offset):
    tensors, expected = layer(offset=offset)
    assert torch.equal(read(AUTO_ROUND | stated, tensors, Shape(32, 64)).dequantize(), expected)


def test_written_rules_match_their_layers_and_no_others():
    spec, block = WeightSpec(32, symmetric=True), "model.layers.1"
    own = dict.fromkeys([f"{block}.self_attn.q_proj", f"{block}.mlp.experts"], replace(spec, bits=8))
    rules = GptqFormat().write_config(Recipe(spec, (f"{block}.mlp.gate",), own))["dynamic"]

    def bits(name):
        return next((rule.get("bits") for key, rule in rules.items() if re.match(key[2:], name)), 4)

    names = [
        "self_attn.q_proj",
        "self_attn.qkv_proj",
        "mlp.experts",
        "mlp.experts.3.up_proj",
        "mlp.gate",
        "mlp.gate_proj",
    ]
    assert [bits(f"{block}.{name}") for name in names] == [8, 8, 8, 8, None, 4]
    assert {bits(f"{block}0.{name}") for name in names} == {4}


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "repacked for the marlin kernels.*Give the GPTQ checkpoint"),
        (GPTQ | {"format": "bitblas"}, "repacked for the bitblas kernels"),
        (GPTQ | {"quant_method": "marlin"}, "repacked for the marlin kernels"),
        ({"bits": 4, "desc_act": False, "is_marlin_format": True}, "repacked for the marlin kernels"),
        (GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "Remove the wrong one"),
        (GPTQ | {"format": "qqq"}, "'qqq'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation is"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is"),
        (GPTQ | {"dynamic": {"x": {"bits": 9}}}, "bits is 9"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "packing_format is"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "bits": 5}, "bits is 5"),
        (AUTO_ROUND | {"extra_config": {"x": {"act_bits": 8}}}, "act_bits is 8"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type is"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config is"),
    ],
)
def test_what_awq_cant_run_is_refused_by_name(stated, message):
    with pytest.raises(InputError, match=message):
        QuantConfig.from_checkpoint(stated)


KEYS = st.sampled_from(
    [*GPTQ, "desc_act", "static_groups", "format", "meta", "quantizer", "dynamic", "extra_config", "backend", "-:x"]
)
SCALARS = st.none() | st.booleans() | st.integers(-2, 17) | st.sampled_from(["gptq_v2", "gptqmodel:1", "", 4.0, 0.5])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=4)


@settings(quick, max_examples=200)
@example(GPTQ, {"dynamic": []})
@example(AUTO_ROUND, {"extra_config": []})
@given(st.sampled_from([GPTQ, AUTO_ROUND]), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_json_is_read_soundly_or_refused(start, content):
    config = None
    with contextlib.suppress(InputError):
        config = QuantConfig.from_checkpoint(start | content)
    assert config is None or QuantConfig.from_checkpoint(config.to_checkpoint()) == config
