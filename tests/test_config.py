import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from awq.config import QuantConfig
from awq.errors import InputError


def test_autoawq_settings_round_trip():
    given = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM", "modules_to_not_convert": ["mlp"]}
    config = QuantConfig.from_user(given)
    assert config == QuantConfig(64, ("mlp",))
    assert QuantConfig.from_checkpoint(config.to_checkpoint()) == config


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"w_bit": 8}, "bits is 8"),
        ({"zero_point": False}, "zero_point is False"),
        ({"version": "GEMV"}, "version is 'GEMV'"),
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
        QuantConfig.from_user(given)


KEYS = ["bits", "w_bit", "group_size", "q_group_size", "version", "zero_point", "modules_to_not_convert", "other"]
SCALARS = st.none() | st.booleans() | st.integers(-2, 130) | st.floats() | st.text(max_size=4)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=2), SCALARS, max_size=1)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_any_json_is_read_soundly_or_refused(content):
    with contextlib.suppress(InputError):
        config = QuantConfig.from_checkpoint(content)
        assert config.group_size is None or config.inputs_per_group(256) >= 1
        assert QuantConfig.from_checkpoint(config.to_checkpoint()) == config
