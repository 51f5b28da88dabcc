import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import awq


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_every_kernel_is_clean(tool):
    paths = [Path(awq.__file__).parents[1], Path(__file__).parents[1]]
    # Without torch's pool, each tensor is an allocation of its own, and a step outside it is seen.
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=3awq", "--print-limit", "8"]
    command = ["compute-sanitizer", *options, sys.executable, "-m", "support.every_kernel"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "all ran" in done.stdout
    assert "SUMMARY: 0 " in done.stdout, done.stdout
