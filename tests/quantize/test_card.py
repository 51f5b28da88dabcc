import re

import pytest
from huggingface_hub import ModelCard
from support.results import PLAIN_ROUNDING, made_up

from awq.checkpoint.card import read_card, restated
from awq.quantize.report.card import model_card

OWN = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["awq", "4-bit"]}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "README.md").write_bytes(text.encode())
        return read_card(tmp_path / "README.md")

    return read


@pytest.fixture
def metadata(read):
    return lambda source_card="", **changes: ModelCard(model_card(made_up(**changes), read(source_card))).data.to_dict()


def test_the_card_has_the_settings_and_figures():
    card = model_card(made_up(skipped={"a.0.gate": "a router", "a.1.gate": "a router"}, thin_experts={"a.0.e.3": 0}))
    for fact in (
        "in nats | 0.0390",
        "89.1%",
        "15.29",
        "14.68",
        "| Group size | 64 |",
        "32 tokens in 4 samples",
        "112.0 MB",
    ):
        assert fact in card
    assert "a.\\*.gate (2 layers): a router" in card and "reached 1 expert." in card
    assert "may be poor" not in card and "may be poor" in model_card(made_up(evaluation=PLAIN_ROUNDING))


def test_the_hub_reads_the_source_and_its_licence(metadata):
    source_card = (
        "\ufeff---\r\nlicense: mit\r\nlanguage: [en, no]\r\ndate: 2020-13-45\r\ntags: [theirs]\r\n---\r\n# Theirs"
    )
    expected = {"base_model": "owner/name", "base_model_relation": "quantized", "license": "mit"}
    assert metadata(source_card=source_card) == {**OWN, **expected, "language": ["en", "no"]}
    assert metadata(model="/home/me/hub/models--owner--name/snapshots/0a1b/")["base_model"] == "owner/name"


@pytest.mark.parametrize("front", ["{", "a list", "license: {a: b}", "language: &a [*a]", "[" * 5000])
def test_a_broken_source_card_is_ignored(front, metadata):
    assert metadata(model="/a/folder", source_card=f"---\n{front}\n---\n") == OWN


@pytest.mark.parametrize("spelling", ["private/tuned", "./private/tuned/", "{}/private/tuned", "private/tuned/."])
def test_a_folder_is_named_by_its_last_part_only(tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private" / "tuned").mkdir(parents=True)
    card = model_card(made_up(model=spelling.format(tmp_path)))
    assert card == model_card(made_up(model="/elsewhere/tuned")) and "private" not in card


def test_names_stay_text():
    card = model_card(made_up(model="/a/<img src=x>[a](b)\n# _c_ d_e", settings={"a": "b|c\n"}))
    assert "# \\<img src=x\\>\\[a\\](b)\\# \\_c\\_ d_e in 4 bits" in card and "| a | b\\|c |" in card


def test_only_an_unedited_card_is_ours(read):
    card = model_card(made_up())
    assert read(card).is_intact and read("\ufeff" + card.replace("\n", "\r\n")).is_intact
    assert read(card + "My notes")[1:] == ("My notes", True, True)
    assert not any(read(text).is_intact for text in ["", "# Mine", card.replace("## Use", "## Thanks")])
    for text in (card, "Mine. " + card):
        assert read(restated(read(text), {"Group size": "32"}, 1000)).is_intact == (text == card)
    first_release = re.sub("overwriting, and keeps what follows this line", "overwriting unless it was edited", card)
    assert first_release != card and read(first_release).is_intact
