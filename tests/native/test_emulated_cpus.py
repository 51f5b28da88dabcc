"""Runs the CPU kernels as other processors would: under qemu, and through SIMDe with the sanitizers on."""

import functools
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import cpu_checks, cpu_engine_checks, cpu_family_checks, cpu_integer_checks
from support.cpu_checks import poisoned_outputs

from awq import _native
from awq.ops import cpu_support

CHECKS = cpu_checks.CHECKS + cpu_engine_checks.CHECKS + cpu_family_checks.CHECKS + cpu_integer_checks.CHECKS
HERE = Path(__file__).resolve().parent
ARM_COMPILER = "aarch64-linux-gnu-g++"
ARM_LIBRARIES = "/usr/aarch64-linux-gnu"

BUILDS = {
    # Without inlining, a function that two instruction sets' files share is left for the linker to merge.
    "x86_64": ["-DCMAKE_CXX_FLAGS=-fno-inline"],
    "aarch64": ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_CXX_COMPILER={ARM_COMPILER}"],
    "sanitized": ["-DSANITIZE=ON"],
}

pytestmark = [
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"),
    pytest.mark.skipif(not (HERE.parents[1] / "awq_cpu").is_dir(), reason="needs the kernels' sources"),
]


def need(program, package):
    path = shutil.which(program, path=Path(sys.executable).parent) or shutil.which(program)
    return path or pytest.skip(f"needs {program} (Debian: {package})")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(name):
        cmake, folder = need("cmake", "cmake"), tmp_path_factory.mktemp(name)
        need("make", "make")
        run(cmake, "-S", HERE, "-B", folder, "-G", "Unix Makefiles", *BUILDS[name])
        run(cmake, "--build", folder, "--parallel", str(torch.get_num_threads()))
        return folder / "runner"

    return build


def memory_of(tensor):
    """The bytes from a tensor's first element to its last."""
    if tensor is None or tensor.numel() == 0:
        return torch.empty(0, dtype=torch.uint8).numpy()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([span], [1]).view(torch.uint8).numpy()


def run_check(check, command, instruction_set):
    """Runs the check with each launch sent to the runner."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as runner:

        def send(launch, tensors):
            blocks = [memory_of(tensor) for tensor in tensors]
            runner.stdin.write(struct.pack("2q", torch.get_num_threads(), len(blocks)))
            for block in (launch, *blocks):
                runner.stdin.write(struct.pack("q", len(block)))
                runner.stdin.write(block)
            runner.stdin.flush()
            for block in blocks:
                assert runner.stdout.readinto(block) == len(block), "the runner died"

        assert runner.stdout.readline().decode().strip() == instruction_set
        with mock.patch.object(cpu_support, "run", side_effect=send) as sent, poisoned_outputs():
            check()
    assert sent.called
    assert runner.returncode == 0


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("processor", "instruction_set"), [("cortex-a53", "neon"), ("neoverse-n1", "neon-dotprod")])
def test_arm(build, processor, instruction_set, check):
    qemu = need("qemu-aarch64", "qemu-user")
    need(ARM_COMPILER, "g++-aarch64-linux-gnu")
    run_check(check, [qemu, "-L", ARM_LIBRARIES, "-cpu", processor, build("aarch64")], instruction_set)


@pytest.mark.parametrize(
    ("processor", "instruction_set"),
    [
        ("qemu64", "portable"),
        ("Nehalem", "portable"),
        ("SandyBridge", "portable"),  # AVX, but no AVX2
        ("Haswell,-fma", "portable"),
        ("Haswell,-xsave", "portable"),  # as when the system doesn't save the wide registers
        ("Haswell", "avx2"),
    ],
)
def test_an_older_x86_meets_no_instruction_that_it_lacks(build, processor, instruction_set):
    qemu = need("qemu-x86_64", "qemu-user")
    for check in (cpu_checks.random_shapes, cpu_engine_checks.norms):
        run_check(check, [qemu, "-cpu", processor, build("x86_64")], instruction_set)


def test_an_instruction_sets_file_exports_nothing_but_its_table(build):
    nm = need("nm", "binutils")
    objects = list(build("x86_64").parent.glob("**/isa/*.o"))
    assert len(objects) == 4
    for path in objects:
        symbols = run(nm, "--defined-only", "--extern-only", "--demangle", path).splitlines()
        functions = [line for line in symbols if line.split()[1] in "TW"]
        assert any(line.endswith("Kernels") for line in symbols)
        assert not functions, path.name


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("instruction_set", ["portable", "avx2", "avx512", "avx512-vnni"])
def test_under_sanitizers(build, instruction_set, check):
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("needs SIMDe (Debian: libsimde-dev)")
    if instruction_set == "avx2" and "avx2" not in _native.load("cpu").instruction_sets():
        pytest.skip("this CPU lacks avx2")
    run_check(check, [build("sanitized"), instruction_set], instruction_set)
