"""Lints what ruff and mypy don't read."""

import argparse

from ci.environments import conda_forge, scripts_of, uv
from ci.shell import ROOT, path_with, run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(args: argparse.Namespace) -> None:
    linters = scripts_of(conda_forge("linters", "actionlint=1.7.12", "shellcheck", "python=3.11", "conda-smithy=3.57"))
    env = {"PATH": path_with(linters)}
    run(linters / "actionlint", cwd=ROOT, env=env)
    run(linters / "shellcheck", "ci/do", ".ci/run", cwd=ROOT)
    uv("tool", "run", "zizmor==1.30.1", "--offline", "--persona=pedantic", ".github", cwd=ROOT)
    run(linters / "conda-smithy", "recipe-lint", "recipe", cwd=ROOT, env=env)
