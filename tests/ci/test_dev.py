"""The choices of scripts/dev.py, on imagined machines. Nothing here runs pip or reaches a network."""

import sys

import pytest


@pytest.fixture
def machine(dev, monkeypatch):
    """Sets up a machine with no torch, and returns the commands that were run on it."""

    def provide_torch(*, system="linux", gpu=None, configured="2.16.0, 2.3.1+cpu", pytorch=""):
        def output(*command):
            listed = pytorch if "--index-url" in command else configured
            return f"torch\nAvailable versions: {listed}\n" if "index" in command and listed else ""

        commands = []
        monkeypatch.setattr(dev, "output", output)
        monkeypatch.setattr(dev, "run", lambda *command: commands.append(command[len(dev.PIP_INSTALL) :]))
        monkeypatch.setattr(dev, "borrow_torch", lambda: False)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", system)
            dev.provide_torch(gpu and dev.Gpu(gpu, ["8.6"]))
        return commands

    return provide_torch


def test_a_cpu_build_in_pips_own_sources_is_taken(machine):
    assert machine(configured="2.16.0, 2.13.0+cpu, 2.12.0+cpu", pytorch="2.16.0+cpu") == [("torch==2.13.0+cpu",)]


def test_otherwise_pytorchs_index_is_asked(machine, dev):
    assert machine(pytorch="2.16.0+cpu") == [("torch==2.16.0+cpu", "--extra-index-url", dev.TORCH_INDEX + "cpu")]


def test_the_user_is_told_when_no_cpu_build_can_be_had(machine, capsys):
    assert machine() == []
    assert "No cpu build of torch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("system", "driver", "expected"),
    [
        ("linux", (13, 1), []),
        ("linux", (12, 7), ["torch==2.9.0+cu126"]),
        ("win32", (13, 1), ["torch==2.9.0+cu130"]),
        ("win32", None, []),
        ("darwin", None, []),
    ],
)
def test_torch_suits_the_driver(machine, system, driver, expected):
    commands = machine(system=system, gpu=driver, pytorch="2.9.0+cpu, 2.9.0+cu126, 2.9.0+cu130")
    assert [command[0] for command in commands] == expected


def test_a_torch_that_is_there_is_borrowed(dev, monkeypatch, tmp_path):
    monkeypatch.setattr(dev, "has_torch", lambda: False)
    monkeypatch.setattr(dev, "output", lambda *command: f"{sys.implementation.cache_tag}\n{tmp_path}\n")
    monkeypatch.setattr(dev, "run", lambda *command: pytest.fail(f"ran {command}"))
    dev.provide_torch(None)
    [path_file] = tmp_path.glob("*.pth")
    assert (dev.Path(path_file.read_text().strip()) / "torch" / "__init__.py").exists()


def test_cards_are_read_from_nvidia_smi(dev, monkeypatch):
    banner = "| NVIDIA-SMI 570.86.10   Driver Version: 570.86.10   CUDA Version: 12.8 |"
    monkeypatch.setattr(dev, "output", lambda *command: "9.0\n6.1\n9.0\n" if command[1:] else banner)
    assert dev.find_gpu() == ((12, 8), ["6.1", "9.0"])


@pytest.mark.parametrize(
    ("cards", "environment", "expected"),
    [
        (None, {}, {"AWQ_CUDA": "0"}),
        (["6.1"], {}, {"AWQ_CUDA": "0"}),
        (["12.0", "6.1", "8.6"], {}, {"TORCH_CUDA_ARCH_LIST": "12.0;8.6"}),
        (None, {"AWQ_CUDA": "1"}, {}),
        (["8.6"], {"TORCH_CUDA_ARCH_LIST": "9.0"}, {}),
    ],
)
def test_cuda_is_compiled_for_this_machine_alone(dev, monkeypatch, cards, environment, expected):
    monkeypatch.setattr(dev.os, "environ", environment)
    assert dev.cuda_settings(cards and dev.Gpu((13, 0), cards)) == expected


def test_a_changed_kernel_is_rebuilt_and_changed_python_is_not(dev, monkeypatch, tmp_path):
    monkeypatch.setattr(dev, "ROOT", tmp_path)
    fingerprints = [dev.fingerprint({})]
    for name in ("awq/auto.py", "awq_cpu/isa/avx2.cpp"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("changed")
        fingerprints.append(dev.fingerprint({}))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize(
    ("torch", "expected"),
    [
        ((), [".[dev,interop]"]),
        ((2, 4), [".[dev]", "transformers<5"]),
        ((2, 9), [".[dev]"]),
        ((2, 10), [".[dev,interop]"]),
    ],
)
def test_no_extra_replaces_the_torch_that_is_there(dev, monkeypatch, torch, expected):
    monkeypatch.setattr(dev, "torch_release", lambda: torch)
    assert dev.requirements("[dev,interop]") == expected
