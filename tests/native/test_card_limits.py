"""What the CUDA code declines on cards with little shared memory. That is decided on the host, so no GPU is needed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parents[1] / "awq_cuda"

pytestmark = [
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
    pytest.mark.skipif(not SOURCES.is_dir(), reason="needs the kernels' sources"),
]


def test_a_transform_is_declined_only_past_the_cards_shared_memory(tmp_path):
    program, sources = tmp_path / "transform_fits", [HERE / "transform_fits.cu", SOURCES / "transform" / "kronecker.cu"]
    subprocess.run(["nvcc", "-std=c++17", "-arch=compute_80", "-I", SOURCES, "-o", program, *sources], check=True)

    def most_features(kilobytes):
        without_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
        return 128 * int(subprocess.check_output([program, str(kilobytes * 1024)], env=without_gpus))

    assert [most_features(kilobytes) for kilobytes in (64, 99, 163)] == [14336, 32768, 32768]
