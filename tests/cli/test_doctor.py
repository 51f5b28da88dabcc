import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import _awq_command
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
    assert (len(ran["kernels"]), "float16" in ran["dtypes"]) == (9, True)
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
    monkeypatch.setattr(cpu, "kernel", lambda *form: lambda x, *rest: x.new_ones(len(x), form[-1].outputs))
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


def install_autoawq(folder):
    (folder / "autoawq-0.2.9.dist-info").mkdir()
    (folder / "autoawq-0.2.9.dist-info" / "METADATA").write_text("Name: autoawq\nVersion: 0.2.9\n")


def test_an_installed_autoawq_is_a_problem(tmp_path, monkeypatch, capsys):
    install_autoawq(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    status, report = doctor(capsys)
    assert status == 1
    assert "AutoAWQ 0.2.9 is installed" in report["problems"][0] and "pip uninstall autoawq" in report["problems"][0]


@pytest.mark.parametrize(("uninstalled", "message"), [(False, "pip uninstall autoawq"), (True, "are missing")])
def test_the_command_explains_a_package_that_autoawq_has_broken(tmp_path, uninstalled, message):
    shutil.copy(_awq_command.__file__, tmp_path)
    (tmp_path / "awq").mkdir()
    if not uninstalled:
        install_autoawq(tmp_path)
        (tmp_path / "awq" / "__init__.py").write_text("from awq.models.auto import AutoAWQForCausalLM")
    code = "import sys; sys.path.insert(0, '.'); from _awq_command import main; sys.exit(main())"
    command = [sys.executable, "-I", "-S", "-c", code, "doctor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and message in done.stderr
    done = subprocess.run([*command, "--json"], cwd=tmp_path, capture_output=True, text=True)
    assert message in json.loads(done.stdout)["problems"][0]
