"""What the plugin does before any model is loaded. Most of these need no vLLM."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from _awq_vllm import METHOD

START = "import _awq_vllm, sys; _awq_vllm.register(); _awq_vllm.register(); assert 'awq' not in sys.modules"


@pytest.fixture
def python(tmp_path):
    """Runs Python beside a release of vLLM that has none of today's insides."""
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").touch()
    (tmp_path / "vllm-99.dist-info").mkdir()
    (tmp_path / "vllm-99.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 99\n")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    return lambda *words: subprocess.run([sys.executable, *words], env=variables, capture_output=True, text=True)


def test_vllm_finds_it():
    (entry,) = metadata.entry_points(group="vllm.general_plugins", name="awq")
    assert entry.load().__name__ == "register"


def test_a_release_that_it_doesnt_fit_starts_unless_the_flag_is_given(python):
    done = python("-c", START)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    done = python("-c", START, "--quantization", METHOD)
    assert done.returncode and "doesn't work with vLLM 99" in done.stderr and "Leave the flag out" in done.stderr


def test_the_doctor_names_a_misfit_which_is_no_failure(python):
    report = json.loads(python("-m", "awq", "doctor", "--json").stdout)
    assert (
        report["ok"] and report["vllm"]["version"] == "99" and "doesn't work with vLLM 99" in report["vllm"]["misfit"]
    )


def test_the_doctor_finds_that_a_real_one_fits(environment):
    done = subprocess.run([sys.executable, "-m", "awq", "doctor"], env=environment, capture_output=True, text=True)
    assert f"vLLM {metadata.version('vllm')}: the plugin fits" in done.stdout
