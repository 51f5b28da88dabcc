import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from awq.compat.quant_config import read_quant_config
from awq.errors import InputError
from awq.formats import COMPRESSED, GEMM, GEMV_FAST
from awq.formats.config import QuantConfig
from awq.quant.spec import Recipe, WeightSpec
from awq.quantize.options import Options


def config(format, group_size, *skipped, **spec):
    return QuantConfig(format, Recipe(WeightSpec(group_size, **spec), skipped))


def test_autoawqs_settings_are_read():
    given = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM", "modules_to_not_convert": ["mlp"]}
    assert read_quant_config(given, None, ["mlp", "q_proj"], False) == (4, 64, ("mlp", "q_proj"))
    assert QuantConfig.from_checkpoint(given) == config(GEMM, 64, "mlp")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"w_bit": 7}, "bits must be"),
        ({"zero_point": False}, "zero_point is False"),
        ({"version": "exl2"}, "version is 'exl2'"),
        ({"q_group_size": 48}, "32, 64, 128"),
        ({"q_group_size": 0}, "positive whole number"),
        ({"q_group_size": "128"}, "positive whole number"),
        ({"q_group_size": 64, "group_size": 128}, "given twice"),
        ({"groupsize": 64}, "no setting 'groupsize'"),
        ({"modules_to_not_convert": "lm_head"}, "list of module names"),
        ([4], "dictionary"),
    ],
)
def test_unsupported_settings_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        Options(
            **dict(zip(("bits", "group_size", "skipped"), read_quant_config(given, None, None, False), strict=True))
        )


def compressed(weights=(), scheme=(), **settings):
    """As llm-compressor writes them."""
    weights = {"num_bits": 4, "type": "int", "group_size": 128, "strategy": "group", "actorder": None, **dict(weights)}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None, **dict(scheme)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": group}, **settings}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"w_bit": 4, "q_group_size": 64, "version": "GEMV-Fast"}, config(GEMV_FAST, 64)),
        (compressed(ignore=["lm_head"]), config(COMPRESSED, 128, "lm_head", symmetric=True)),
        (compressed({"symmetric": False, "actorder": "weight"}), config(COMPRESSED, 128)),
        (compressed({"num_bits": 3}), config(COMPRESSED, 128, symmetric=True, bits=3)),
        (compressed({"actorder": "group"}), config(COMPRESSED, 128, symmetric=True, activation_order=True)),
        (compressed({"strategy": "channel", "group_size": None}), config(COMPRESSED, -1, symmetric=True)),
        (compressed({"strategy": None}, quant_method=None), config(COMPRESSED, 128, symmetric=True)),
    ],
)
def test_other_formats_settings_round_trip(given, expected):
    assert QuantConfig.from_checkpoint(given) == expected
    assert QuantConfig.from_checkpoint(expected.to_checkpoint()) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (compressed({"num_bits": 7}), "num_bits is 7"),
        (compressed({"type": "float"}), "type is 'float'"),
        (compressed({"strategy": "tensor"}), "strategy is 'tensor'"),
        (compressed(scheme={"input_activations": {"num_bits": 8}}), "input_activations is"),
        (compressed(transform_config={"config_groups": {"u": {"type": "hadamard"}}}), "transform_config is"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(kv_cache_scheme="fp8"), "kv_cache_scheme must be a dictionary"),
    ],
)
def test_other_compressed_tensors_schemes_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        QuantConfig.from_checkpoint(given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"format_version": None}, "whole number from 1, not None"),
        ({"format_version": True}, "whole number from 1, not True"),
        ({"format_version": 0}, "whole number from 1, not 0"),
        ({"format_version": 2}, "Upgrade awq"),
        ({"version": "gemm"}, "version is 'gemm'"),
        ({"group_size": 128}, "group_size is 128"),
        ({"bits": 8}, "bits is 8"),
    ],
)
def test_unsound_settings_of_a_scheme_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        QuantConfig.from_checkpoint({"quant_method": "awq", "version": "w4a8", "format_version": 1, **given})


KEYS = ["bits", "w_bit", "group_size", "q_group_size", "version", "zero_point", "modules_to_not_convert", "other"]
SCALARS = st.none() | st.booleans() | st.integers(-2, 130) | st.floats() | st.text(max_size=4)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=2), SCALARS, max_size=1)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([{"group_size": 64}, {"version": "w4a4", "format_version": 1}]),
    st.dictionaries(st.sampled_from([*KEYS, "format_version"]), VALUES, max_size=3),
)
def test_any_json_is_read_soundly_or_refused(start, content):
    with contextlib.suppress(InputError):
        config = QuantConfig.from_checkpoint(start | content)
        assert config.spec.inputs_per_group(256) >= 1
        assert QuantConfig.from_checkpoint(config.to_checkpoint()) == config
