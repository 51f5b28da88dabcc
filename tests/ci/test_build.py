"""The build's decisions: which architectures, whether CUDA at all, and that a failure is never hidden."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ci import matrix
from ci.shell import NOT_INHERITED, ROOT


@pytest.fixture
def architectures(program, tmp_path):
    script = tmp_path / "architectures.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.28)\ninclude("{(ROOT / "cmake" / "CudaArchitectures.cmake").as_posix()}")\n'
        'awq_cuda_architectures(found "${NVCC}" "$ENV{REQUEST}")\nmessage(STATUS "${found}")\n'
    )

    def parse(request, nvcc="12.8.93"):
        command = [program("cmake"), f"-DNVCC={nvcc}", "-P", script]
        done = subprocess.run(command, env={**os.environ, "REQUEST": request}, capture_output=True, text=True)
        return done.stdout.strip("- \n").replace(";", " "), " ".join(done.stderr.split())

    return parse


@pytest.mark.parametrize("variant", [v for v in matrix.VARIANTS.values() if v.cuda], ids=lambda variant: variant.name)
def test_each_toolkit_builds_what_the_matrix_lists(architectures, variant):
    kinds = {"sm": "real", "compute": "virtual"}
    expected = [f"{number}-{kinds[kind]}" for kind, number in (name.split("_") for name in variant.architectures)]
    assert architectures("", f"{variant.cuda}.1") == (" ".join(expected), "")


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("8.6", "86-real"),
        ("7.5+PTX", "75-real 75-virtual"),
        ("9.0", "90a-real"),
        ("9.0+PTX", "90a-real 90-virtual"),
        ("9.0a+ptx", "90a-real 90-virtual"),
        ("compute_75", "75-virtual"),
        ("compute_90", "90-virtual"),
        ("12.0f;10.0a", "100a-real 120f-real"),
        (' "12.0, 8.0;sm_80  86;"\r\n', "80-real 86-real 120-real"),
        ("Ampere;Hopper+PTX", "80-real 86-real 90a-real 86-virtual 90-virtual"),
    ],
)
def test_requested_architectures(architectures, request_, expected):
    assert architectures(request_) == (expected, "")


def test_old_cards_in_a_list_are_left_out_with_a_warning(architectures):
    found, messages = architectures("6.1 7.0 8.0")
    assert found == "80-real"
    assert "has 6.1, which is left out" in messages


@pytest.mark.parametrize(
    ("request_", "nvcc", "message"),
    [
        ("8", "12.8", "has '8'"),
        ("fast", "12.8", "has 'fast'"),
        ("7.0", "12.8", "AWQ_CUDA=0"),
        ("12.0", "12.1", "9.0+PTX"),
    ],
)
def test_impossible_requests_name_the_fix(architectures, request_, nvcc, message):
    found, messages = architectures(request_, nvcc)
    assert not found
    assert message in messages


@pytest.fixture
def configure(program, tmp_path):
    """Configures the project's own CMake files around a module of one line."""
    source = tmp_path / "a folder"
    shutil.copytree(ROOT / "cmake", source / "cmake")
    shutil.copy(ROOT / "CMakeLists.txt", source)
    for name, file in (("cpu", "module.cpp"), ("cuda", "module.cu")):
        (source / f"awq_{name}").mkdir()
        (source / f"awq_{name}" / "CMakeLists.txt").write_text(f"awq_add_extension(_{name} {file})")
        (source / f"awq_{name}" / file).write_text("namespace { __global__ void k() {} } void f() { k<<<1, 1>>>(); }")

    def cmake(*arguments, **variables):
        env = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED} | variables
        done = subprocess.run([program("cmake"), *arguments], env=env, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    def configure(folder=source, **variables):
        tools = [f"-DCMAKE_MAKE_PROGRAM={program('ninja')}", f"-DPython_EXECUTABLE={sys.executable}"]
        return cmake("-S", folder, "-B", folder / "build", "-GNinja", *tools, **variables)

    configure.source, configure.cmake = source, cmake
    return configure


def test_cuda_can_be_left_out(configure):
    code, messages = configure(AWQ_CUDA="0")
    assert code == 0, messages
    assert "CUDA is left out" in messages


def test_a_misspelt_choice_is_refused(configure):
    code, messages = configure(AWQ_CUDA="maybe")
    assert code
    assert "AWQ_CUDA is 'maybe'" in messages


@pytest.mark.skipif(os.name == "nt", reason="its stand-in for nvcc is a shell script")
def test_a_broken_nvcc_fails_the_build_even_when_cuda_was_not_demanded(configure, tmp_path):
    nvcc = Path(tmp_path, "toolkit", "bin", "nvcc")
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text("#!/bin/sh\necho 'this toolkit is damaged' >&2\nexit 1\n")
    nvcc.chmod(0o755)
    code, messages = configure(CUDA_HOME=str(nvcc.parents[1]))
    assert code
    assert "CUDA is left out" not in messages
    assert "toolkit" in messages


def test_cuda_code_is_the_same_in_any_folder(configure, program, tmp_path):
    built = []
    for folder in (shutil.copytree(configure.source, tmp_path / "elsewhere"), configure.source):
        for code, messages in (
            configure(folder, CUDACXX=program("nvcc"), TORCH_CUDA_ARCH_LIST="8.0"),
            configure.cmake("--build", folder / "build", "--target", "_cuda"),
        ):
            assert code == 0, messages
        [module] = (folder / "build" / "awq").iterdir()
        subprocess.run([program("strip"), module], check=True)
        built.append(module.read_bytes())
    assert built[0] == built[1]
