import re

import pytest
import torch

from awq.errors import KernelError
from awq.ops import cuda_support


@pytest.mark.parametrize(
    ("error", "capability", "toolkit", "driver", "advice"),
    [
        ("cudaErrorNoKernelImageForDevice", (7, 0), 12010, 12040, "is 7.0, and awq needs 7.5"),
        ("cudaErrorNoKernelImageForDevice", (8, 6), 12010, 12040, "code for 90a-real.*TORCH_CUDA_ARCH_LIST=8.6"),
        ("cudaErrorInsufficientDriver", (8, 6), 13000, 12040, "CUDA 13.0, and the driver runs up to 12.4"),
        ("cudaErrorUnsupportedPtxVersion", (8, 7), 12080, 12020, "Update the driver"),
        ("cudaErrorMemoryAllocation", (8, 6), 12080, 12020, "free memory"),
    ],
)
def test_each_failure_has_its_fix(error, capability, toolkit, driver, advice):
    assert re.search(advice, cuda_support.remedy(error, capability, toolkit, driver, "90a-real"))


def test_other_accelerators_are_named():
    with pytest.raises(KernelError, match="no kernels for mps"):
        cuda_support.device_code(torch.device("mps"))
