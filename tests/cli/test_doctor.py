import json
import os
import subprocess
import sys

import pytest
import torch

from awq import _native
from awq.cli import main
from awq.ops.w4a16 import cpu


def doctor(capsys):
    status = main(["doctor", "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_it_runs_the_kernels(device, capsys):
    _, report = doctor(capsys)
    backend = report["backends"][device]
    assert backend["ok"], backend["problem"]
    ran = backend if device == "cpu" else backend["devices"][0]
    assert (len(ran["kernels"]), "float16" in ran["dtypes"]) == (5, True)
    main(["doctor"])
    assert f"{device.upper()} kernels: ok" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_having_no_gpu_is_no_failure(capsys):
    status, report = doctor(capsys)
    cuda = report["backends"]["cuda"]
    assert (status, report["problems"], cuda["ok"], cuda["loaded"]) == (0, [], False, cuda["built"])
    assert cuda["problem"]


def test_a_missing_extension_is_named_with_its_fix(monkeypatch, capsys):
    monkeypatch.setattr(_native, "is_built", lambda backend: False)
    monkeypatch.setattr(_native, "load", _native.load.__wrapped__)
    assert main(["doctor"]) == 1
    assert "Problem: This install of awq has no CPU kernels. Install a wheel" in capsys.readouterr().out


def test_a_wrong_kernel_is_caught(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "kernel", lambda *shape: lambda x, *rest: x.new_ones(len(x), shape[2]))
    status, report = doctor(capsys)
    assert status == 1
    assert "is off by" in report["problems"][0]


def test_a_broken_torch_is_reported(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "awq", "doctor"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "libcudnn.so.9" in done.stdout
