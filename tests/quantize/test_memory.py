import ctypes
import gc
import platform
import re
import weakref
from pathlib import Path

import pytest
import torch
from support.architectures import build
from support.runs import finish, quantize_folder, start
from support.tiny import save_tiny, tiny_model

from awq.hf.weights import Weights
from awq.support import memory

ROOM = 60 * 2**20  # bytes
M_MMAP_THRESHOLD = -3  # of mallopt


def status(key):
    return int(re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def quantize_both(folder, options):
    """The deep model gets no more memory than the shallow one left to the process, plus half of its own size."""
    import resource

    # Left to itself, glibc raises this and keeps a few freed blocks, more or fewer as the threads happen to run.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 * 1024)
    settings = {"samples": 1, "skipped": ("mlp",)} | options  # which makes large blocks quick
    quantize_folder(folder / "shallow", folder / "out-shallow", **settings)
    peak = status("VmHWM")
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + ROOM, resource.RLIM_INFINITY))
    assert memory.free_memory(torch.device("cpu")) <= ROOM
    quantize_folder(folder / "deep", folder / "out-deep", **settings)
    growth = status("VmHWM") - peak  # this counts mapped pages too
    assert growth < ROOM / 3, f"the peak rose by {growth} bytes"


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "VmHWM" not in Path("/proc/self/status").read_text(),
    reason="needs glibc and Linux's accounting",
)
@pytest.mark.parametrize("options", [{}, {"bits": 3, "head_bits": 8, "effort": "default"}], ids=["plain", "surveyed"])
def test_ten_times_the_layers_fit_under_a_cap_that_the_model_exceeds(tmp_path, options):
    for name, layers in (("shallow", 2), ("deep", 20)):
        save_tiny(tmp_path / name, tiny_model(num_hidden_layers=layers, intermediate_size=8192))
    assert (tmp_path / "deep" / "model.safetensors").stat().st_size > 2 * ROOM
    assert finish(start(quantize_both, tmp_path, options)) == [0]


@pytest.mark.parametrize("options", [{}, {"size": "8bpw"}], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_a_block_is_freed_before_the_next_is_read(architecture, options, tmp_path, monkeypatch):
    blocks, alive, load = [], [], Weights.load

    def counting_load(self, name, *args, **kwargs):
        alive.append(sum(earlier() is not None for earlier in blocks))
        module = load(self, name, *args, **kwargs)
        blocks.extend(weakref.ref(weight) for key, weight in module.named_parameters() if "proj" in key and name)
        return module

    save_tiny(tmp_path / "source", build(architecture))
    monkeypatch.setattr(Weights, "load", counting_load)
    gc.disable()  # a reference cycle would hold the memory until the collector happens to run
    try:
        quantize_folder(tmp_path / "source", tmp_path / "out", samples=1, **options)
    finally:
        gc.enable()
    assert len(alive) > 4 and not any(alive)
