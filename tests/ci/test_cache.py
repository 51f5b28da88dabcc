"""Commands that start together share one cache. Neither may clear an environment that the other is still making."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ci import environments
from ci.shell import ROOT

# Stands in for python3: it makes an environment slowly, whose interpreter succeeds at anything.
SLOW_VENV = """#!/bin/sh
echo made >>"$AWQ_CI_CACHE/log"
sleep 0.5
mkdir -p "$4/bin"
printf '#!/bin/sh\\n' >"$4/bin/python"
chmod +x "$4/bin/python"
"""


@pytest.mark.skipif(not shutil.which("flock"), reason="needs flock")
def test_two_first_uses_make_the_tools_once(tmp_path):
    python = tmp_path / "python3"
    python.write_text(SLOW_VENV)
    python.chmod(0o755)
    env = {**os.environ, "AWQ_CI_CACHE": str(tmp_path), "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    commands = [subprocess.Popen(["bash", ROOT / "ci" / "do"], env=env) for _ in range(2)]
    assert [command.wait(60) for command in commands] == [0, 0]
    assert (tmp_path / "log").read_text().split() == ["made"]


def test_two_first_uses_make_a_conda_environment_once(tmp_path, monkeypatch):
    made = []

    def slow_create(command, option, prefix, *packages):
        made.append(prefix)
        time.sleep(0.2)
        prefix.mkdir(parents=True, exist_ok=True)

    monkeypatch.setattr(environments, "cache", lambda: tmp_path)
    monkeypatch.setattr(environments, "micromamba", slow_create)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(environments.conda_forge, ["tools"] * 2)
    assert made == [first] == [second]
