"""Hands the checker each kind of broken artifact."""

import argparse
import random
import struct
import subprocess

import pytest
from support import artifacts
from support.artifacts import CU121, CU128, LINUX, fatbin, module, package

from ci import binary, check, matrix
from ci.shell import ReleaseError

pytestmark = artifacts.needs_linux_compiler

CPU, CUDA = "awq/_cpu.abi3.so", "awq/_cuda.abi3.so"


@pytest.fixture(autouse=True)
def without_abi_audit(request, monkeypatch):
    """abi3audit takes a second to start, so only the tests about it run it."""
    if "abi3" not in request.node.originalname:
        monkeypatch.setattr(check, "abi_problems", lambda path: [])


@pytest.fixture
def wheel(tmp_path):
    """A good +cu121 wheel, but for the changes asked for. A file that is None is left out."""

    def make(changes=None, version="1.2.0+cu121", **options):
        files = {name: data for name, data in (package(fatbin()) | (changes or {})).items() if data is not None}
        return artifacts.wheel(tmp_path, version, files, **options)

    return make


def assert_refused(artifact, *words):
    found = check.problems(artifact)
    assert any(all(word in problem for word in words) for problem in found), found


@pytest.mark.parametrize("name", artifacts.PYTHON_FILES)
def test_a_missing_package_is_refused(wheel, tmp_path, name):
    assert_refused(wheel({name: None}), f"lacks {name}")
    assert_refused(artifacts.sdist(tmp_path, "1.2.0", without=name), f"lacks {name}")


def test_good_abi3_wheel_passes(wheel):
    assert check.problems(wheel()) == []


def test_other_good_artifacts_pass(wheel, tmp_path):
    for artifact in (
        wheel({CUDA: None}, "1.2.0+cpu"),
        wheel(package(fatbin(CU128, (8, 7))), "1.2.0"),
        wheel(package(fatbin(CU128, (9, 0))), "1.2.0rc1+cu130"),
        artifacts.sdist(tmp_path, "1.2.0"),
        artifacts.conda_package(tmp_path, "1.2.0", "cpu_h1_0", package()),
        artifacts.conda_package(tmp_path, "1.2.0", "cuda121_h1_321", package(fatbin()), ["__cuda >=12.1"]),
    ):
        assert check.problems(artifact) == [], artifact.name


def test_missing_extensions(wheel):
    assert_refused(wheel({CUDA: None}), "CUDA extension", "missing")
    assert_refused(wheel({CUDA: None}, "1.2.0"), "CUDA extension", "missing")
    assert_refused(wheel({CPU: None}), "CPU extension", "missing")


def test_cuda_in_a_cpu_wheel(wheel):
    assert_refused(wheel(version="1.2.0+cpu"), "_cuda.abi3.so doesn't belong")


@pytest.mark.parametrize("missing", CU121)
def test_missing_architecture(wheel, missing):
    assert_refused(wheel(package(fatbin([name for name in CU121 if name != missing]))), f"lacks code for {missing}")


@pytest.mark.parametrize(("right", "wrong"), [("sm_90a", "sm_90"), ("compute_90", "compute_90a")])
def test_wrong_kind_of_hopper_code(wheel, right, wrong):
    broken = wheel(package(fatbin([wrong if name == right else name for name in CU121])))
    assert_refused(broken, f"lacks code for {right}")
    assert_refused(broken, f"has code for {wrong},")


def test_architecture_missing_from_one_source_file(wheel):
    assert_refused(wheel(package(fatbin() + fatbin(CU121[1:]))), "lacks code for sm_75")


def test_no_device_code(wheel):
    assert_refused(wheel({CUDA: module("_cuda")}), "lacks code for sm_75")
    assert_refused(wheel(package(fatbin()[:-100])), "lacks code for sm_75")


def test_label_and_toolkit_disagree(wheel):
    assert_refused(wheel(package(fatbin(CU128, (9, 0))), "1.2.0+cu128"), "not built by CUDA 12.8")


@pytest.mark.parametrize(
    ("library", "named"),
    [
        ("libtorch_cpu.so", "links torch"),
        ("libc10.so", "links torch"),
        ("libcuda.so.1", "links the CUDA driver"),
        ("libcudart.so.12", "links a shared CUDA library"),
        ("libpython3.11.so.1.0", "links one version of Python"),
        ("libgomp-a34b3233.so.1", "links an OpenMP runtime"),
        ("libz.so.1", "no part of the system"),
    ],
)
def test_linked_library(wheel, library, named):
    assert_refused(wheel({CUDA: module("_cuda", data=fatbin(), links=library)}), named, library)


def test_bundled_library(wheel):
    assert_refused(wheel({"awq.libs/libgomp-1.so.1": b""}), "more than the package", "awq.libs")
    assert_refused(wheel({"awq/lib/libcudart.so.12": b""}), "libcudart.so.12 doesn't belong")


def test_exported_cuda_runtime(wheel):
    assert_refused(wheel({CUDA: module("_cuda", data=fatbin(), code="void cudaMalloc(void) {}")}), "cudaMalloc")


def test_run_path_into_the_build_machine(wheel):
    assert_refused(wheel({CPU: module("_cpu", flags=("-Wl,-rpath,/build/lib",))}), "searches /build/lib")


def test_not_a_module(wheel):
    assert_refused(wheel({CPU: b"text"}), "not a binary")
    assert_refused(wheel({CPU: module("_other")}), "doesn't export PyInit__cpu")


def test_tags_of_one_python(wheel):
    assert_refused(wheel(tag=f"cp311-cp311-{LINUX}"), "ABI tag is cp311-cp311")
    assert_refused(wheel({CPU: None, "awq/_cpu.cpython-311-x86_64-linux-gnu.so": module("_cpu")}), "doesn't belong")


@pytest.mark.parametrize("symbol", ["_PyLong_AsByteArray", "PyObject_GetBuffer"], ids=["private", "stable since 3.11"])
def test_symbol_outside_abi3(wheel, symbol):
    broken = module("_cpu", code=f"void {symbol}(void); void call(void) {{ {symbol}(); }}")
    assert_refused(wheel({CPU: broken, CUDA: None}, "1.2.0+cpu"), "not abi3", symbol)


@pytest.mark.parametrize("tag", ["linux_x86_64", "manylinux_2_34_x86_64", "any"])
def test_unknown_platform_tag(wheel, tag):
    assert_refused(wheel(tag=f"cp310-abi3-{tag}"), f"platform tag {tag}")


@pytest.mark.parametrize("tag", ["manylinux_2_28_aarch64", "macosx_11_0_arm64"])
def test_platform_tag_of_another_machine(wheel, tag):
    assert_refused(wheel({CUDA: None}, "1.2.0+cpu", tag=f"cp310-abi3-{tag}"), "is for linux-x86_64")


@pytest.mark.parametrize(("library", "needed"), [("libc.so.6", "GLIBC_2.34"), ("libstdc++.so.6", "GLIBCXX_3.4.29")])
def test_newer_system_than_the_tag(wheel, library, needed):
    assert_refused(wheel({CPU: module("_cpu", links=library, symbol_version=needed)}), f"needs {needed}")


def test_windows_and_macos_libraries():
    windows, macos = matrix.PLATFORMS["windows-x86_64"], matrix.PLATFORMS["macos-arm64"]

    def problems(platform, libraries, **fields):
        found = binary.Binary(platform.name, libraries, ["PyInit__cpu"], **fields)
        return " ".join([*check.module_problems(found, "_cpu", platform), *check.portability_problems(found, platform)])

    assert not problems(windows, ["python3.dll", "KERNEL32.dll", "api-ms-win-crt-heap-l1-1-0.dll"])
    assert "one version of Python" in problems(windows, ["python310.dll"])
    assert "the CUDA driver" in problems(windows, ["nvcuda.dll"])
    assert "links torch" in problems(windows, ["torch_cpu.dll"])
    assert not problems(macos, ["libSystem.B.dylib", "libc++.1.dylib"], oldest_macos=check.Version("11.0.0"))
    assert "needs macOS 14" in problems(macos, [], oldest_macos=check.Version("14.0"))


def test_reads_a_macos_module(tmp_path):
    libraries = struct.pack("<6I32s", 0xC, 56, 24, 0, 0, 0, b"/usr/lib/libSystem.B.dylib")
    oldest = struct.pack("<6I", 0x32, 24, 1, 14 << 16, 14 << 16, 0)
    header = struct.pack("<8I", 0xFEEDFACF, 0x0100000C, 0, 8, 2, len(libraries + oldest), 0, 0)
    (tmp_path / "module").write_bytes(header + libraries + oldest)
    found = binary.read(tmp_path / "module")
    assert (found.platform, found.libraries, found.oldest_macos.major) == ("macos-arm64", ["libSystem.B.dylib"], 14)


def test_renamed_wheel(wheel):
    path = wheel(tag="cp310-abi3-linux_x86_64")
    assert_refused(path.rename(path.with_name(path.name.replace("linux_x86_64", LINUX))), "different tags")


def test_too_large(wheel):
    assert_refused(wheel({"awq/blob": random.Random(0).randbytes(check.MAX_BYTES)}), "too large")


def test_bad_versions(wheel):
    assert_refused(wheel(version="1.2.0+cu999"), "+cu999")
    assert_refused(wheel(version="0.0.0+cu121"), "no version")
    assert_refused(wheel({"awq-1.2.0+cu121.dist-info/METADATA": artifacts.metadata("1.3").encode()}), "metadata 1.3")


@pytest.mark.parametrize("torch", ["==2.8.0", ">=2.5", ">=2.4,<2.12"])
def test_would_replace_torch(wheel, torch):
    assert_refused(wheel(torch=torch), "would replace torch")


def test_damaged(wheel, tmp_path):
    assert_refused(wheel(tampered={"awq/__init__.py": b"changed"}), "awq/__init__.py does not match RECORD")
    assert_refused(wheel(tampered={"awq/__init__.py": None}), "awq/__init__.py is in RECORD, and missing")
    for path in (wheel(), artifacts.sdist(tmp_path, "1.0"), artifacts.conda_package(tmp_path, "1", "cpu_0", package())):
        path.write_bytes(path.read_bytes()[:200])
        assert_refused(path, "can't be read")
    assert_refused(tmp_path / "absent.whl", "no such file")


def test_broken_sdists(tmp_path):
    assert_refused(artifacts.sdist(tmp_path, "1.2.0", without="awq_cuda/a.cu"), "sources of awq_cuda")
    assert_refused(artifacts.sdist(tmp_path, "1.2.0", without="CMakeLists.txt"), "lacks CMakeLists.txt")
    assert_refused(artifacts.sdist(tmp_path, "1.2.0", extra=CPU), "holds a binary")
    assert_refused(artifacts.sdist(tmp_path, "1.2.0+cpu"), "PyPI refuses")


def test_broken_conda_packages(tmp_path):
    def conda(build, files, depends=()):
        return artifacts.conda_package(tmp_path, "1.2.0", build, files, depends)

    assert_refused(conda("cuda121_h1_321", package(), ["__cuda >=12.1"]), "CUDA extension", "missing")
    assert_refused(conda("cuda121_h1_321", package(fatbin())), "no __cuda")
    assert_refused(conda("cpu_h1_0", package(), ["__cuda"]), "wrong machines")
    assert_refused(conda("cuda118_h1_318", package(fatbin())), "not in ci/matrix.toml")


def test_command_reports_every_bad_file(wheel):
    files = [wheel({CUDA: None}), wheel({CUDA: None}, "1.2.0+cpu"), wheel(version="1.2.0+cu130")]
    with pytest.raises(ReleaseError, match=r"(?s)\+cu121.*\+cu130") as error:
        check.main(argparse.Namespace(artifacts=files))
    assert "+cpu" not in str(error.value)


def test_reads_what_nvcc_writes(program, tmp_path):
    (tmp_path / "kernel.cu").write_text("__global__ void kernel(int* out) { *out = 1; }")
    targets = ["arch=compute_80,code=[sm_80,compute_80]", "arch=compute_90a,code=sm_90a"]
    command = [program("nvcc"), "--fatbin", "-Xfatbin=-compress-all", *(f"-gencode={target}" for target in targets)]
    subprocess.run([*command, "kernel.cu"], cwd=tmp_path, check=True)
    [images] = binary.fatbins((tmp_path / "kernel.fatbin").read_bytes())
    assert sorted(image.architecture for image in images) == ["compute_80", "sm_80", "sm_90a"]
