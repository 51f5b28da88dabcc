from html.parser import HTMLParser
from pathlib import Path

import pytest
from support.results import PLAIN_ROUNDING, made_up

from awq.errors import InputError
from awq.quantize.report.file import Report
from awq.quantize.report.page import render
from awq.quantize.report.result import LayerError


class Page(HTMLParser):
    def __init__(self, **changes):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(render(made_up(**changes)))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "|"

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


def test_the_page_has_every_figure_and_needs_nothing_else():
    page = Page(skipped={"a.0.gate": "a router", "a.1.gate": "a router"}, thin_experts={"a.0.experts.3": 2})
    for fact in ("0.0390", "89.1%", "from 14.68", "model.layers.2.mlp.up_proj|3.3%|20.0%", "a.1.gate", "a router"):
        assert fact in page.text
    assert "a.0.experts.3" in page.values("title") and "2 tokens" in page.text
    assert "height:16.5%" in page.values("style")  # 3.3 of 20
    assert page.values("href") == ["#skipped", "#thin"] and not page.values("src") and "url(" not in page.text
    assert "may be poor" not in page.text and "may be poor" in Page(evaluation=PLAIN_ROUNDING).text


@pytest.mark.parametrize(
    ("scheme", "finer"), [("w4a16", "more bits, a smaller group size"), ("w4a4", "a scheme with more bits")]
)
def test_a_poor_model_gets_the_advice_for_its_scheme(scheme, finer):
    assert f"more calibration text, {finer} or a higher effort" in Page(evaluation=PLAIN_ROUNDING, scheme=scheme).text


def test_names_stay_text():
    bad = '"><script>alert(1)<!-- {{ 7 }} &amp;'
    layers = [LayerError(f"{bad}.0.{bad}", 0.1)]
    page = Page(model=bad, settings={bad: bad}, layers=layers, skipped={bad: bad}, thin_experts={f"{bad}.{bad}": 1})
    assert "script" not in dict(page.elements) and "footer" in dict(page.elements)
    assert page.text.count(bad) == page.text.count("alert") >= 10


def test_thousands_of_layers_make_a_chart_of_a_few_rows():
    names = [f"l.{block}.experts.{e}.{kind}" for block in range(20) for e in range(125) for kind in ("up", "down")]
    page = Page(layers=[LayerError(name, 0.9 if name == "l.7.experts.99.up" else 0.1) for name in names])
    assert page.values("class").count("bars") == 2
    assert "Error|\n|l.7.experts.99.up|90.0%" in page.text and page.text.count("|l.") > 5000


@pytest.mark.parametrize("errors", [[], [0.0], [float("nan"), float("inf"), 1e-30]])
def test_odd_errors_still_make_a_page(errors):
    assert "0.0390" in Page(layers=[LayerError("unnumbered", error) for error in errors]).text


def test_it_goes_into_a_new_folder_and_replaces_only_a_report(tmp_path):
    path = tmp_path / "out" / "report.HTML"
    report = Report(path, [tmp_path / "out"])
    assert not list(tmp_path.iterdir())
    report.write(made_up(evaluation=PLAIN_ROUNDING))
    again = Report(path)
    again.write(made_up())
    assert path.read_text("utf-8") == render(made_up()) and list(path.parent.iterdir()) == [path]
    path.write_text("mine")
    with pytest.raises(InputError, match="isn't a report"):
        again.write(made_up())
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.html", "isn't a report"),
        ("folder", "names a folder"),
        ("later/", "names a folder"),
        ("mine.html/report.html", "Can't write"),
        ("x" * 300, "Can't write"),
        ("new", "take the place"),
        ("new/out", "take the place"),
        ("new/out/config.json", "take the place"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_path_is_refused_at_once(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    Path("mine.html").write_text("<p>Mine")
    with pytest.raises(InputError, match=message):
        Report(name, ["new/out"])
