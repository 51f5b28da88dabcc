"""The manual is true: its examples run, its links lead somewhere, and its tables are those of the benchmarks."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from support.checkpoints import editing_json
from support.runs import quantize_folder
from support.tiny import save_tiny

from awq import cli

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

pytestmark = pytest.mark.skipif(not (ROOT / "docs").is_dir(), reason="needs the manual beside the tests")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readmes_python_runs_as_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    quantize_folder(save_tiny(tmp_path / "source"), tmp_path / "smollm2-awq")
    with editing_json(tmp_path / "smollm2-awq" / "tokenizer_config.json") as tokenizer:  # as SmolLM2's class has it
        tokenizer["model_input_names"] = ["input_ids", "attention_mask"]
    (example,) = code_blocks(ROOT / "README.md", "python")
    exec(example, {})
    assert re.match(r"The tallest mountain is.+", capsys.readouterr().out, re.DOTALL)


def test_the_example_of_experts_runs_as_printed():
    (example,) = (block for block in code_blocks(ROOT / "docs/reference/python.md", "python") if "moe" in block)
    exec(example, names := {})
    assert names["y"].shape == names["x"].shape


@every_page
def test_every_command_parses(page):
    for line in (line for block in code_blocks(page, "sh") for line in block.splitlines() if line.startswith("awq ")):
        assert cli.parse(shlex.split(line, comments=True)[1:]).run


@every_page
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", text_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@every_page
def test_every_source_path_exists(page):
    paths = re.findall(r"`((?:awq|awq_cuda|awq_cpu|tests|scripts|ci|docs)/[\w/.-]*)`", text_of(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_tables_are_those_of_the_recorded_runs():
    figures = runpy.run_path(str(ROOT / "scripts" / "figures.py"))
    for name, arguments in figures["RUNS"].items():
        assert figures["read"](name)["command"] == f"awq bench {arguments}"
        assert cli.parse(["bench", *arguments.split()]).run
    for page in figures["PAGES"]:
        assert figures["filled"](text_of(page)) == text_of(page), "run `python scripts/figures.py write`"
